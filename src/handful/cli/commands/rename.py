"""`handful rename`: rename or merge a class of a saved model."""

from pathlib import Path

from click import argument, command

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.model_editing import edit_saved_model, report_edit
from handful.pipeline.editing import rename_class


@command
@shared.model
@argument("old")
@argument("new")
@shared.moved_encoder
@shared.device
def rename(model: Path, old: str, new: str, encoder: str | None, device: str) -> None:
    """Rename a class, or merge it into another class.

    If NEW is already a class of MODEL, the examples of OLD join it.
    """
    before, after = edit_saved_model(
        model, encoder, device, lambda loaded: rename_class(loaded, old, new)
    )
    is_merge = len(after.classes) < len(before.classes)
    display.print_message(
        f"Merged '{old}' into '{new}'." if is_merge else f"Renamed '{old}' to '{new}'."
    )
    report_edit(model, before, after)
