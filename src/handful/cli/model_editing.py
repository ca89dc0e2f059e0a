"""The steps that the commands share when they change a saved model."""

from collections.abc import Callable
from pathlib import Path

from handful.cli import display
from handful.model import Model
from handful.outputs.diagnostics import describe_size
from handful.serialization.storage import load_model, lock_model, save_model


def save_and_report(model: Model, directory: Path, *, overwrite: bool) -> None:
    save_model(model, directory, overwrite=overwrite)
    display.print_message(f"Saved {directory}: {describe_size(model)}.")


def edit_saved_model(
    directory: Path, encoder_path: str | None, device: str, edit: Callable[[Model], Model]
) -> tuple[Model, Model]:
    """Load, edit and save the model under its lock. Return it before and after `edit`."""
    with lock_model(directory):
        before = load_model(directory, encoder_path, device)
        after = edit(before)
        save_model(after, directory, overwrite=True)
    return before, after


def report_edit(directory: Path, before: Model, after: Model) -> None:
    display.print_message(f"Saved {directory}: {describe_size(after)}.")
    if len(after.classes) == 1 < len(before.classes):
        display.print_message("With one class left, it now rejects the images that depart from it.")
