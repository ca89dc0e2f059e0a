"""`handful label`: label a pool of images in the browser, with active learning."""

import signal
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from click import IntRange, command, option

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.arguments import PATH, find_input_images
from handful.cli.prediction_outputs import PredictionOutputs
from handful.data.examples import read_classes
from handful.encoders.encoder import Encoder
from handful.labelling.session import LabellingSession, limit_blas_threads
from handful.labelling.store import STORE_FILE_NAME
from handful.serialization.storage import check_model_output, is_model, load_model
from handful.server.label_page import LabelPage
from handful.server.server import PageServer, create_listener
from handful.utils.errors import require

# At most this many of the pool's images determine the depth scale of a new model.
_DEPTH_SCALE_SAMPLE_SIZE = 256


@command
@shared.images
@option(
    "--model",
    type=PATH,
    metavar="MODEL",
    required=True,
    help="The directory for the labels and the model. It may be new.",
)
@option(
    "--examples",
    type=PATH,
    metavar="EXAMPLES",
    help="Labelled images, or a .txt file of class names, to start from.",
)
@option("--class", "classes", metavar="NAME", multiple=True, help="A class to start with.")
@option("--good", metavar="CLASS", help="Pass or reject each image, against this class.")
@option("--output", "-o", type=PATH, metavar="FILE.csv", help="Default: MODEL-labels.csv.")
@option("--copy-to", type=PATH, metavar="DIR", help="For sorted copies. Default: MODEL-sorted.")
@option("--port", type=IntRange(0, 65535), default=0, metavar="N", help="0 is any free port.")
@shared.declare_flag("--no-browser", help="Only print the page's address.")
@shared.optional_encoder
@shared.all_rows
@shared.no_cache
@shared.device
def label(
    images: tuple[Path, ...],
    model: Path,
    examples: Path | None,
    classes: tuple[str, ...],
    good: str | None,
    output: Path | None,
    copy_to: Path | None,
    port: int,
    no_browser: bool,
    encoder: str | None,
    all_rows: bool,
    no_cache: bool,
    device: str,
) -> None:
    """Label many images in the browser, with few clicks.

    IMAGES are files, or directories to search recursively. Every label is saved at once; run the
    same command again to continue.
    """
    check_model_output(model, overwrite=True)
    outputs = PredictionOutputs(model, output, None, copy_to)
    outputs.check_paths(model / STORE_FILE_NAME, *images, *filter(None, [examples]))
    require(
        not (examples and model.resolve().is_relative_to(examples.resolve())),
        f"--model is inside {examples}, where it would be read as a class. Choose another "
        "directory.",
    )
    with create_listener(port) as listener:
        labelled = read_classes(examples, all_rows=all_rows) if examples else None
        scan = find_input_images(images, skip=copy_to)
        sample = scan.images[:: 1 + len(scan.images) // _DEPTH_SCALE_SAMPLE_SIZE]
        if labelled:
            outputs.check_outside_examples(labelled.paths, set(labelled.labels))
            sample += [*labelled.paths, *labelled.negatives]
        image_encoder = _load_encoder(model, encoder, device, not no_cache, sample)
        with closing(
            LabellingSession(model, image_encoder, scan.images, labelled, classes, good)
        ) as session:
            translate_error = partial(display.translate_parameters, command=label)
            page = LabelPage(session, output, copy_to, scan.errors, translate_error)
            server = PageServer(page.create_routes(), listener)
            session.start()
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt), limit_blas_threads():
                display.print_message(
                    f"Label {len(scan.images):,} images at this address; Ctrl-C stops."
                )
                print(server.url, flush=True)
                if not no_browser:
                    server.open_browser()
                server.run()
            signal.signal(signal.SIGTERM, previous_handler)

            display.print_message("Your labels are saved. Run the same command again to continue.")
            is_saved = bool(session.save_model())
            errors: list[str] = []
            if (
                is_saved
                and (output or copy_to)
                and page.exported_revision != session.state.revision
            ):
                _, errors = page.write_results(copies=bool(copy_to))
            elif is_saved:
                display.print_message(f"Saved {model}, which `handful predict` takes.")
    display.exit_on_read_errors(errors)


def _load_encoder(
    model_directory: Path, name: str | None, device: str, use_cache: bool, sample: list[str]
) -> Encoder:
    """Return the saved model's encoder or a new one, with its first stage loaded."""
    if is_model(model_directory):
        encoder = load_model(model_directory, name, device, use_cache, require_encoder=True).encoder
        assert encoder
        encoder = encoder.with_depth_scale(sample)
    else:
        encoder = Encoder.from_name(
            name or "default", device, use_cache=use_cache
        ).with_example_statistics(sample)
    for network_name in encoder.stages[
        0
    ].backbone_names:  # An invalid encoder fails before the page opens.
        encoder.load_backbone(network_name)
    return encoder
