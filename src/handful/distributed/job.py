"""A resumable prediction job: lists the images, and predicts those missing from its checkpoint.

Ray schedules the tasks, and retries those of a dead worker. The predictions return to the driver,
so no shared disk is needed.
"""

import hashlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from handful.data.discovery import ImageScan
from handful.distributed.checkpoint import JobCheckpoint, open_checkpoint
from handful.distributed.cluster import connect_to_cluster
from handful.distributed.execution import JobConfig, execute_tasks
from handful.distributed.storage_errors import StorageError
from handful.distributed.stores import ImageStore, open_stores
from handful.model import Model
from handful.outputs.results import ResultBatch
from handful.serialization.model_state import serialize_model
from handful.utils.errors import require
from handful.utils.progress import track_progress

logger = logging.getLogger(__name__)


class JobResult(NamedTuple):
    """The predictions in listing order, and a `path: cause` message for each unreadable input."""

    batches: Iterator[ResultBatch]
    read_errors: list[str]


@contextmanager
def run_job(
    model: Model,
    locations: Sequence[str],
    scan: ImageScan,
    output: Path | None,
    *,
    address: str,
    coverage: float,
    with_probabilities: bool,
) -> Iterator[JobResult]:
    """Predict the images at `locations` on Ray, and yield the result for the caller to write.

    Args:
        locations: Paths or URLs of files and directories.
        scan: Filters the listing, and records skipped files and missing paths.
        output: The file that the caller writes. The checkpoint is stored beside it until the
            context exits without an exception.
        address: `local`, `auto`, or a cluster's HOST:PORT.
    """
    require(
        model.device in ("auto", "cpu"),
        f"Ray workers run on the CPU, so `device={model.device}` is unsupported. Omit `device`.",
    )
    config = JobConfig(model, coverage, with_probabilities, address)
    stores = open_stores(locations)
    with ExitStack() as stack:
        persistent_path = _get_checkpoint_path(output)
        path = persistent_path or Path(stack.enter_context(tempfile.TemporaryDirectory()), "job")
        checkpoint = stack.enter_context(open_checkpoint(path, compute_job_digest(config)))
        try:
            _list_images(stores, scan, checkpoint)
            _predict_pending_images(config, stores, checkpoint)
            read_errors = scan.errors + checkpoint.list_read_errors()
            yield JobResult(checkpoint.iter_result_batches(), read_errors)
        except BaseException as error:
            if persistent_path and checkpoint.has_predictions():
                logger.info("Progress is saved in %s. Run the same command to resume.", path)
            if isinstance(error, StorageError):
                raise StorageError(
                    f"The storage failed, so no results were written. Cannot read {error}"
                ) from None
            raise


def compute_job_digest(config: JobConfig) -> str:
    """Hash the options and the model's whole saved state. Any change invalidates a checkpoint."""
    model = config.model
    manifest, arrays = serialize_model(model, Path(Path.cwd().anchor))
    options = (version("handful"), config.coverage, config.with_probabilities, dict(model.costs))
    digest = hashlib.sha256(repr((options, manifest)).encode())
    for name, array in sorted(arrays.items()):
        digest.update(name.encode() + array.tobytes())
    return digest.hexdigest()


def _get_checkpoint_path(output: Path | None) -> Path | None:
    """Return the path beside `output`, or None for standard output, a pipe or a device."""
    if output is None or (output.exists() and not output.is_file()):
        return None
    return output.with_name(f"{output.name}.progress")


def _list_images(stores: Sequence[ImageStore], scan: ImageScan, checkpoint: JobCheckpoint) -> None:
    for store_index, store in enumerate(stores):
        checkpoint.add_images(store_index, store.list_images(scan))
    scan.log_skipped_files()
    if not checkpoint.has_images():
        raise scan.build_no_images_error([store.name for store in stores])


def _predict_pending_images(
    config: JobConfig, stores: Sequence[ImageStore], checkpoint: JobCheckpoint
) -> None:
    image_count, predicted_count = checkpoint.count_images()
    if predicted_count:
        logger.info(
            "Resuming: %s of the %s images already have predictions.",
            f"{predicted_count:,}",
            f"{image_count:,}",
        )
    pending_count = image_count - predicted_count
    if not pending_count:
        return
    logged_warnings = set()
    with (
        connect_to_cluster(config.address),
        track_progress("Classifying images", pending_count) as meter,
    ):
        images = checkpoint.iter_pending_images()
        for result in execute_tasks(config, stores, images, pending_count):
            for image_id, serialized_prediction in result.predictions:
                checkpoint.record_prediction(image_id, serialized_prediction)
            for image_id, message in result.read_errors:
                checkpoint.record_read_error(image_id, message)
            checkpoint.commit_if_due()
            for warning in result.warnings:
                if warning not in logged_warnings:
                    logger.warning("%s", warning)
            logged_warnings.update(result.warnings)
            if result.storage_errors:
                raise StorageError(result.storage_errors[0])
            meter.advance(len(result.predictions) + len(result.read_errors))
