"""`handful undo`: revert a saved model's last change."""

from pathlib import Path

from click import command

from handful.cli import arguments as shared
from handful.cli import display
from handful.outputs.diagnostics import describe_size
from handful.serialization.storage import lock_model, read_model, restore_previous_model


@command
@shared.model
def undo(model: Path) -> None:
    """Restore a model as it was before its last change.

    A second undo brings that change back.
    """
    with lock_model(model):
        restore_previous_model(model)
        restored = read_model(model)
    display.print_message(
        f"Restored {model}: {describe_size(restored)}. Run undo again to bring the change back."
    )
