"""`handful suggest`: select the images that are most useful to label next."""

import os
from pathlib import Path

from click import IntRange, command, option

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.arguments import PATH, check_output, find_input_images, list_model_files
from handful.data.tabular.parsing import escape_path_cell
from handful.encoders.encoder import Encoder
from handful.labelling.suggesting import suggest_files
from handful.outputs.results import write_label_template
from handful.outputs.shell_commands import format_command
from handful.outputs.table_writer import check_table_output
from handful.serialization.storage import load_model

MAX_SUGGESTIONS = 1000


@command
@shared.images
@option(
    "--model",
    type=PATH,
    metavar="MODEL",
    help="Select the images that would improve this model most.",
)
@option(
    "--count",
    type=IntRange(1, MAX_SUGGESTIONS),
    default=30,
    metavar="N",
    help="The number of images.",
)
@option("--output", "-o", type=PATH, metavar="FILE.csv", help="Write the list here.")
@shared.optional_encoder
@shared.no_cache
@shared.device
def suggest(
    images: tuple[Path, ...],
    model: Path | None,
    count: int,
    output: Path | None,
    encoder: str | None,
    no_cache: bool,
    device: str,
) -> None:
    """List the images that are most worth labelling next.

    Without a model, they are typical ones that cover all of IMAGES. Fill in the labels, and pass
    the file to `fit` or `add`.
    """
    if output:
        check_output(output, *images, *(list_model_files(model) if model else ()))
        check_table_output(output)
    model_or_encoder = (
        load_model(model, encoder, device, not no_cache, require_encoder=True)
        if model
        else Encoder.from_name(encoder or "default", device, use_cache=not no_cache)
    )
    scan = find_input_images(images)
    paths, errors = suggest_files(scan.images, count, model_or_encoder)
    if len(paths) < count:
        display.print_message(f"Images that are left to label: {len(paths):,}.")
    if output:
        write_label_template(output, [_make_relative_to_table(path, output) for path in paths])
        arguments = ["add", model, output] if model else ["fit", output, "--output", "MODEL"]
        next_command = format_command(*arguments, *(["--encoder", encoder] if encoder else []))
        display.print_message(
            f"Wrote {len(paths):,} images to {output}. Label them, then: {next_command}"
        )
    else:
        display.print_rows(("path", "label"), [(escape_path_cell(path), "") for path in paths])
    display.exit_on_read_errors([*scan.errors, *errors])


def _make_relative_to_table(path: str, table_path: Path) -> str:
    """Rewrite a relative `path` to start from the table's directory, as label tables require."""
    start = table_path.parent.resolve()
    if Path(path).is_absolute() or start == Path.cwd():
        return path
    if start.drive != Path.cwd().drive:
        return str(Path.cwd() / path)
    return os.path.relpath(path, start)
