"""`handful predict`: label images with a saved model, on this machine or on Ray."""

import pkgutil
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path

from click import argument, command, option

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.arguments import find_input_images
from handful.cli.prediction_outputs import PredictionOutputs
from handful.core.predictions import check_coverage
from handful.data.discovery import HEATMAP_SUFFIX, ImageScan, is_url
from handful.model import Model
from handful.outputs.results import ResultBatch, build_result_batch
from handful.pipeline.prediction import batch_images_lazily, predict_images
from handful.serialization.storage import load_model
from handful.utils.errors import require
from handful.utils.extras import require_extra
from handful.utils.progress import track_progress

IMAGES_PER_BATCH = 1024
# Resolved on demand, because its module is slow to import and needs the `ray` extra.
_RUN_JOB_TARGET = "handful.distributed.job:run_job"


@command
@shared.model
@argument("images", nargs=-1, required=True)  # As text, since a Path would corrupt s3://bucket.
@shared.result_file
@shared.report
@shared.copy_to
@shared.coverage
@option(
    "--ray",
    metavar="local|ADDRESS",
    help="Compute on Ray: on this machine, or on the cluster at this address.",
)
@shared.false_alarms
@shared.heatmaps
@shared.costs
@shared.probabilities
@shared.moved_encoder
@shared.no_cache
@shared.device
def predict(
    model: Path,
    images: tuple[str, ...],
    output: Path | None,
    report: Path | None,
    copy_to: Path | None,
    coverage: float,
    ray: str | None,
    false_alarms: float | None,
    heatmaps: Path | None,
    costs: dict[str, float],
    probabilities: bool,
    encoder: str | None,
    no_cache: bool,
    device: str,
) -> None:
    """Label images with a saved model.

    MODEL is a directory that `fit` wrote. IMAGES are files, or directories to search recursively.
    With --ray, they may be URLs such as s3://bucket/photos. --output may end in .parquet.
    """
    check_coverage(coverage)
    outputs = PredictionOutputs(model, output, report, copy_to, heatmaps, probabilities)
    _check_ray_options(images, outputs, ray)
    paths = [Path(image) for image in images]
    outputs.check_paths(*paths)
    loaded_model = load_model(model, encoder, device, not no_cache, require_encoder=True)
    loaded_model = loaded_model.with_decision_options(costs, false_alarms)
    outputs.check_outside_examples(loaded_model.examples.paths, loaded_model.classes.tolist())
    if ray is not None:
        _predict_on_ray(loaded_model, images, outputs, coverage, ray)
    elif report or heatmaps:  # These need all predictions at once.
        outputs.predict_and_write(loaded_model, find_input_images(paths, skip=copy_to), coverage)
    else:
        _stream_predictions(loaded_model, paths, outputs, coverage)


def _check_ray_options(images: Sequence[str], outputs: PredictionOutputs, ray: str | None) -> None:
    # As a path, s3://bucket/labels.csv has lost a slash, and would be a directory named "s3:".
    require(
        outputs.output is None or not is_url(outputs.output.as_posix().replace(":/", "://", 1)),
        "--output must be a file on this machine. Write it here, and then upload it.",
    )
    if ray is None:
        require(
            not any(map(is_url, images)),
            "Images at a URL such as s3://bucket/photos are read by Ray. Add --ray local.",
        )
    else:
        require(
            not (outputs.report or outputs.heatmaps or outputs.copy_to),
            "--ray writes only the rows, so it takes neither --report, --heatmaps nor --copy-to.",
        )
        require_extra("ray", "--ray")


def _predict_on_ray(
    model: Model,
    locations: Sequence[str],
    outputs: PredictionOutputs,
    coverage: float,
    address: str,
) -> None:
    run_job = pkgutil.resolve_name(_RUN_JOB_TARGET)
    with run_job(
        model,
        locations,
        _create_scan(outputs),
        outputs.output,
        address=address,
        coverage=coverage,
        with_probabilities=outputs.probabilities,
    ) as result:
        outputs.write_batches(model, result.batches, result.read_errors)
    display.exit_on_read_errors(result.read_errors)


def _stream_predictions(
    model: Model, paths: Sequence[Path], outputs: PredictionOutputs, coverage: float
) -> None:
    """Discover, predict and write the images one batch at a time."""
    scan = _create_scan(outputs)
    path_batches = batch_images_lazily(scan.iter_image_paths(paths), IMAGES_PER_BATCH)
    if not (first_batch := next(path_batches, [])):
        scan.log_skipped_files()
        raise scan.build_no_images_error(paths)

    def generate_results() -> Generator[ResultBatch, None, None]:
        with ExitStack() as stack:
            meter = None
            # Tables on a terminal would overwrite a progress bar, and show the progress themselves.
            prints_tables = display.is_terminal() and not outputs.output
            if len(first_batch) == IMAGES_PER_BATCH and not prints_tables:
                image_count = sum(1 for _ in _create_scan(outputs).iter_image_paths(paths))
                meter = stack.enter_context(track_progress("Classifying images", image_count))
            for batch_paths in chain([first_batch], path_batches):
                with meter.track_subtask(len(batch_paths)) if meter else nullcontext():
                    batch = predict_images(model, batch_paths, coverage)
                scan.errors += batch.list_errors()
                yield build_result_batch(batch, with_probabilities=outputs.probabilities)
        scan.log_skipped_files()

    with closing(generate_results()) as results:
        outputs.write_batches(model, results, scan.errors)
    display.exit_on_read_errors(scan.errors)


def _create_scan(outputs: PredictionOutputs) -> ImageScan:
    return replace(
        ImageScan.from_copy_destination(outputs.copy_to), ignored_suffixes=(HEATMAP_SUFFIX,)
    )
