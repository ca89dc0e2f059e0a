"""Transfer of a model through Ray's object store, and the base class of the actors that run it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from handful.core.predictions import DEFAULT_COVERAGE, PredictionBatch, check_coverage
from handful.data.images.sources import FailedImage, NamedBytes
from handful.distributed.serialization import embed_graphs
from handful.model import Model
from handful.pipeline.prediction import batch_images_lazily, predict_images
from handful.serialization.storage import load_model
from handful.utils.errors import InputError, UnreadableImage
from handful.utils.extras import require_extra
from handful.utils.hardware import limit_threads

# `ray` is imported in functions: it is optional, and `connect_to_cluster` configures it first.


class SharedModel(NamedTuple):
    """A reference to a model and its graphs in Ray's object store. Each node fetches them once."""

    reference: Any


def share_model(
    model: str | Path,
    *,
    costs: Mapping[Any, float] | None = None,
    false_alarms: float | None = None,
) -> SharedModel:
    """Load a saved model and put it in Ray's object store, for `BatchClassifier`.

    Args:
        model: The model directory.
        costs: The cost of missing a class, where it is not 1.
        false_alarms: The false positive rate of a model with a good class. By default, the rate
            that the model was saved with.
    """
    require_extra("ray", "Sharing a model")
    loaded_model = load_model(Path(model), device="cpu", require_encoder=True)
    return put_model(loaded_model.with_decision_options(costs, false_alarms), use_cache=False)


def put_model(model: Model, *, use_cache: bool) -> SharedModel:
    """Put `model` and its graphs in Ray's object store."""
    import ray

    return SharedModel(ray.put(embed_graphs(model, use_cache=use_cache)))


class PredictionWorker:
    """A Ray actor that fetches the model once, and uses one thread per assigned CPU."""

    def __init__(self, model: SharedModel, coverage: float = DEFAULT_COVERAGE) -> None:
        import ray

        if not isinstance(model, SharedModel):
            raise InputError(
                f"`model` must be the result of share_model(directory); got {type(model).__name__}."
            )
        check_coverage(coverage)
        os.environ["HANDFUL_PROGRESS"] = "0"
        self.model: Model = ray.get(model.reference)
        context = ray.get_runtime_context()
        resources = context.get_assigned_resources()  # type: ignore[no-untyped-call]
        self._thread_count = max(1, int(resources.get("CPU", 1)))
        self._coverage = coverage

    def _predict_with_retry(
        self, images: list[Any], read_file: Callable[[int], bytes]
    ) -> Iterator[tuple[Sequence[int], PredictionBatch]]:
        """Yield indices into `images` with their results. A later result replaces an earlier one.

        The decoder reports a storage failure like a corrupt file, so each path that fails is read
        again and predicted from its content.

        Args:
            read_file: Returns the content of the path at an index, or raises `StorageError`.
        """

        def reread_image(index: int) -> Any:
            try:
                return attach_file_name(read_file(index), images[index])
            except UnreadableImage as error:
                return FailedImage(images[index], str(error))

        result = self._predict_batch(images)
        yield range(len(images)), result
        failed_indices = [
            index for index in sorted(result.errors) if isinstance(images[index], str)
        ]
        for batch in batch_images_lazily(map(reread_image, failed_indices), len(images)):
            yield failed_indices[: len(batch)], self._predict_batch(batch)
            failed_indices = failed_indices[len(batch) :]

    def _predict_batch(self, images: list[Any]) -> PredictionBatch:
        with limit_threads(self._thread_count):
            return predict_images(self.model, images, self._coverage)


def attach_file_name(image: Any, name: str) -> Any:
    """Return bytes with `name` attached for error messages, and any other `image` unchanged."""
    if isinstance(image, bytes):
        image = NamedBytes(image)
        image.name = name
    return image
