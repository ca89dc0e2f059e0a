"""Builds a job's Ray Data pipeline from its stages, and executes it on the connected cluster."""

import logging
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from handful.distributed.checkpoint import PendingImage
from handful.distributed.cluster import LOCAL_ADDRESS, compute_worker_layout, get_node_cpu_counts
from handful.distributed.stages import PredictionStage, TaskResult, read_files
from handful.distributed.stores import ImageStore
from handful.distributed.worker import put_model
from handful.model import Model
from handful.pipeline.prediction import batch_images_lazily
from handful.utils.errors import HandfulError

# `ray` is imported in functions, because `connect_to_cluster` configures it first.

# Large enough to amortize a task's overhead, and small enough that an interruption loses little.
MAX_TASK_IMAGES_PER_THREAD = 128
# Several tasks per worker balance the load.
_MIN_TASKS_PER_WORKER = 4
# Ray's default is unlimited, so an image that crashes its decoder would crash workers forever.
_MAX_TASK_RETRIES = 8
_DRIVER_READER_COUNT = 2


class JobConfig(NamedTuple):
    """The model and prediction options of a job, and the address of its cluster."""

    model: Model
    coverage: float
    with_probabilities: bool
    address: str


def execute_tasks(
    config: JobConfig,
    stores: Sequence[ImageStore],
    images: Iterable[PendingImage],
    image_count: int,
) -> Iterator[TaskResult]:
    """Predict `images` on the connected cluster, and yield the tasks' results in any order."""
    from ray.exceptions import RayError

    _silence_ray_data()
    dataset = _build_dataset(config, stores, images, image_count)
    try:
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from map(TaskResult.from_json, batch["result"].to_pylist())
    except RayError as error:
        # The message is the worker's traceback, whose last lines contain the cause.
        cause = "\n".join(str(error).strip().splitlines()[-3:])
        raise HandfulError(f"The job failed on Ray:\n{cause}") from error


def build_input_blocks(images: Iterable[PendingImage], block_size: int) -> list[Any]:
    """Return Arrow tables of at most `block_size` images. Each is the input of one task."""
    return [
        pa.table([list(column) for column in zip(*rows, strict=True)], names=PendingImage._fields)
        for rows in batch_images_lazily(images, block_size)
    ]


def _silence_ray_data() -> None:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    # `max_task_retries` has no replacement yet; pyproject.toml allows only releases that accept it.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")


def _build_dataset(
    config: JobConfig,
    stores: Sequence[ImageStore],
    images: Iterable[PendingImage],
    image_count: int,
) -> Any:
    import ray.data

    worker_count, thread_count = compute_worker_layout(get_node_cpu_counts())
    block_size = min(
        MAX_TASK_IMAGES_PER_THREAD * thread_count,
        1 + image_count // (_MIN_TASKS_PER_WORKER * worker_count),
    )
    worker_count = min(worker_count, math.ceil(image_count / block_size))
    dataset = ray.data.from_blocks(build_input_blocks(images, block_size))
    is_local = config.address == LOCAL_ADDRESS
    workers_open_paths = is_local and all(store.is_driver_only for store in stores)
    if not workers_open_paths:
        dataset = _add_read_stage(dataset, stores, worker_count)
    encoder = config.model.encoder
    use_cache = workers_open_paths and encoder is not None and encoder.use_cache
    shared_model = put_model(config.model, use_cache=use_cache)
    return dataset.map_batches(
        PredictionStage,
        fn_constructor_args=[shared_model, config.coverage, config.with_probabilities, stores],
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            min_size=1, initial_size=worker_count, max_size=worker_count if is_local else None
        ),
        num_cpus=thread_count,
        max_task_retries=_MAX_TASK_RETRIES,
    )


def _add_read_stage(dataset: Any, stores: Sequence[ImageStore], worker_count: int) -> Any:
    import ray.data

    reader_count = worker_count
    label_selector = None
    if any(store.is_driver_only for store in stores):
        # On another node, the same path may be missing or refer to a different file.
        reader_count = _DRIVER_READER_COUNT
        label_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return dataset.map_batches(
        read_files,
        fn_args=[stores],
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(reader_count),
        num_cpus=0,  # The stage is I/O-bound.
        label_selector=label_selector,
    )
