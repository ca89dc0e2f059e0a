"""`handful remove`: remove classes or examples from a saved model."""

from pathlib import Path

from click import command, option

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.model_editing import edit_saved_model, report_edit
from handful.pipeline.editing import remove_examples
from handful.utils.errors import format_truncated_list, require


@command
@shared.model
@option("--class", "classes", metavar="NAME", multiple=True, help="A class, with its examples.")
@option(
    "--example",
    "examples",
    metavar="PATH",
    multiple=True,
    help="An example, a copy of it, or a directory of examples.",
)
@shared.moved_encoder
@shared.device
def remove(
    model: Path,
    classes: tuple[str, ...],
    examples: tuple[str, ...],
    encoder: str | None,
    device: str,
) -> None:
    """Remove classes or examples from a model. No image file is deleted.

    --class and --example may be repeated.
    """
    require(bool(classes or examples), "Say what to remove, with --class NAME or --example PATH.")
    require(all(examples), "--example is empty. Give the path of an example.")
    before, after = edit_saved_model(
        model, encoder, device, lambda loaded: remove_examples(loaded, classes, examples)
    )
    old_count, new_count = (
        len(state.examples) + len(state.negatives or ()) for state in (before, after)
    )
    display.print_message(f"Examples removed: {old_count - new_count:,}.")
    remaining = after.classes.tolist()
    if removed := [label for label in before.classes.tolist() if label not in remaining]:
        display.print_message(f"Classes removed: {format_truncated_list(removed, 20)}.")
    report_edit(model, before, after)
