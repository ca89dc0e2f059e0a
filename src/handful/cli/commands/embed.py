"""`handful embed`: save the features of a directory of images."""

from pathlib import Path

from click import argument, command

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.arguments import PATH, check_output
from handful.encoders.embedding import embed_directory
from handful.encoders.encoder import Encoder


@command
@argument("directory", type=PATH)
@shared.declare_output("FILE.npz", "Write the arrays here.")
@shared.encoder
@shared.no_cache
@shared.device
@shared.precision
def embed(
    directory: Path, output: Path, encoder: str, no_cache: bool, device: str, precision: str
) -> None:
    """Save the features, labels and paths of a directory's images.

    The first-level subdirectories of DIRECTORY give the labels.
    """
    check_output(output)
    image_encoder = Encoder.from_name(encoder, device, precision, not no_cache)
    image_count, errors = embed_directory(directory, output, image_encoder)
    display.print_message(f"Wrote the features of {image_count:,} images to {output}.")
    display.exit_on_read_errors(errors)
