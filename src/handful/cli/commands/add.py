"""`handful add`: add classes, examples or corrections to a saved model."""

from pathlib import Path

from click import command

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.model_editing import save_and_report
from handful.data.examples import read_classes
from handful.outputs.diagnostics import describe_issues
from handful.pipeline.editing import add_examples
from handful.serialization.storage import load_model, lock_model


@command
@shared.model
@shared.examples
@shared.moved_encoder
@shared.names
@shared.all_rows
@shared.no_cache
@shared.device
def add(
    model: Path,
    examples: Path,
    encoder: str | None,
    names: bool,
    all_rows: bool,
    no_cache: bool,
    device: str,
) -> None:
    """Give a model new classes, more examples or corrections.

    MODEL is a directory that `fit` wrote; its old images are not needed. EXAMPLES is a directory
    with one subdirectory per class, a CSV of path,label, or a .txt file of names.
    """
    with lock_model(model):
        before = load_model(model, encoder, device, not no_cache, require_encoder=True)
        classes = [str(label) for label in before.classes.tolist()]
        labelled = read_classes(examples, names=names, all_rows=all_rows, known_classes=classes)
        after = add_examples(
            before,
            labelled.paths,
            labelled.labels,
            negatives=labelled.negatives,
            from_directories=labelled.from_directories,
            descriptions=labelled.descriptions,
        )
        save_and_report(after, model, overwrite=True)
    if removed := sorted(set(classes) - set(map(str, after.classes))):
        display.print_message(f"Left without an example, and so removed: {', '.join(removed)}.")
    # Users add the images that were uncertain or wrong, so the cross-validated accuracy would fall
    # just as the model improves.
    display.print_message(
        "To see how many of your images it now gets right, run `handful predict` on them."
    )
    for line in describe_issues(after):
        display.print_message(line)
