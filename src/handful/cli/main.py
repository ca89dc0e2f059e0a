"""The entry point: a lazy command group, and the conversion of errors to exit statuses."""

import importlib
import logging
import sys
from typing import Any

import click
from PIL import Image

from handful.cli import display
from handful.cli.streams import guard_stderr, guard_stdout
from handful.utils.errors import to_handful_error
from handful.utils.hardware import is_first_process

# Each command is in the module `handful.cli.commands.NAME`. Its summary is here, so that
# `handful --help` imports none of them.
COMMAND_SUMMARIES = {
    "classify": "Label images, given a few examples of each class.",
    "fit": "Learn from a few examples of each class, and save the model.",
    "add": "Give a model new classes, more examples or corrections.",
    "predict": "Label images with a saved model.",
    "export": "Write one ONNX file that takes pixels to probabilities.",
    "info": "Show a model's classes, its encoder, and its estimated accuracy.",
    "rename": "Rename a class, or merge it into another class.",
    "remove": "Remove classes or examples from a model.",
    "undo": "Restore a model as it was before its last change.",
    "label": "Label many images in the browser, with few clicks.",
    "suggest": "List the images that are most worth labelling next.",
    "embed": "Save the features, labels and paths of a directory's images.",
    "demo": "Classify a few handwritten digits, to see how it works.",
    "train": "Train a method as a recipe describes.",
    "evaluate": "Score methods on the same episodes.",
    "plot": "Draw one of the papers' figures.",
    "download": "Download a data set and verify it, or say where to get it.",
    "list": "List the methods, recipes, encoders, data sets, backbones or figures.",
    "cache": "Show the cache's location and size, or clear it.",
}
_INTERRUPTED_STATUS = 130


class _LazyGroup(click.Group):
    """Imports a command's module only when that command is requested."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_SUMMARIES:
            return super().get_command(ctx, cmd_name)
        module = importlib.import_module(f"handful.cli.commands.{cmd_name}")
        return next(value for value in vars(module).values() if isinstance(value, click.Command))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMAND_SUMMARIES.items()))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            name, command, remaining = super().resolve_command(ctx, args)
        except click.NoSuchCommand:  # click would suggest only commands that are loaded.
            raise click.NoSuchCommand(args[0], possibilities=COMMAND_SUMMARIES, ctx=ctx) from None
        ctx.ensure_object(display.MessageHandler).command = command
        return name, command, remaining

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1, which means that an input was bad.
            ctx.exit(_INTERRUPTED_STATUS)


@click.group(cls=_LazyGroup, context_settings={"show_default": True, "max_content_width": 100})
@click.version_option(package_name="handful", message="handful %(version)s")
def app() -> None:
    """Classify images from a handful of examples, and compare few-shot methods fairly."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command line with `arguments`, by default `sys.argv`, and exit with its status."""
    Image.MAX_IMAGE_PIXELS = None  # handful's own limit applies, and admits 200-megapixel phones.
    handler = display.MessageHandler()
    logger = logging.getLogger("handful")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    with guard_stderr():
        try:
            with guard_stdout():
                app(arguments, prog_name="handful", obj=handler)
        except Exception as error:
            if (user_error := to_handful_error(error)) is None:
                raise
            message = display.translate_parameters(str(user_error), handler.command)
            display.print_message(f"Error: {message}")
            sys.exit(user_error.exit_status)
