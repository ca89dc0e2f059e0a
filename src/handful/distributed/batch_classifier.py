"""`BatchClassifier`: a model as a stage of a user's Ray Data pipeline."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from handful.core.predictions import DEFAULT_COVERAGE, Prediction, PredictionOrError
from handful.data.images.collections import collect_images
from handful.data.text import escape_surrogates
from handful.distributed.storage_errors import RETRY_DELAYS, read_local_file, retry_storage_errors
from handful.distributed.worker import PredictionWorker, SharedModel, attach_file_name
from handful.model import Model
from handful.utils.errors import InputError, format_truncated_list

# The columns of `read_binary_files` and `read_images`, and then paths that the workers can open.
_IMAGE_COLUMNS = ("bytes", "image", "path")


class BatchClassifier(PredictionWorker):
    """A callable for `Dataset.map_batches` that adds the prediction columns and `error` to a batch.

    An unreadable image has only `error`. The image data is dropped. If the file system fails for a
    path, the read is retried and then raises `StorageError`.

    Args:
        model: The result of `share_model`.
        coverage: The target probability that `candidates` contains the true class.
        column: The name of the image column. By default the first of `bytes`, `image` and `path`.
    """

    def __init__(
        self, model: SharedModel, coverage: float = DEFAULT_COVERAGE, column: str | None = None
    ) -> None:
        super().__init__(model, coverage)
        self._image_columns = (column,) if column else _IMAGE_COLUMNS

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        image_column = self._find_image_column(batch)
        images = collect_images(list(batch[image_column]))
        output_columns = dict(batch)
        has_paths = image_column == "path" or any(isinstance(image, str) for image in images)
        if not has_paths:
            del output_columns[image_column]
        if "path" in batch:
            images = list(map(attach_file_name, images, batch["path"]))
        prediction_columns = _build_arrow_columns(self._predict_rows(images), self.model)
        if conflicting_names := sorted(prediction_columns.keys() & set(batch)):
            raise InputError(
                f"The batch already has the columns {format_truncated_list(conflicting_names)}, "
                "which the predictions would replace. Rename them with Dataset.rename_columns."
            )
        return output_columns | prediction_columns

    def _find_image_column(self, batch: Mapping[str, Any]) -> str:
        for name in self._image_columns:
            if name in batch:
                return name
        raise InputError(
            f"The batch has no column '{self._image_columns[0]}', only "
            f"{format_truncated_list(list(batch))}. Pass the name of the image column, as in "
            "fn_constructor_kwargs={'column': 'photo'}."
        )

    def _predict_rows(self, images: list[Any]) -> list[PredictionOrError]:
        def read_file(index: int) -> bytes:
            path = str(images[index])
            read_once = partial(read_local_file, path, path, was_listed=False)
            return retry_storage_errors(read_once, RETRY_DELAYS)

        results: dict[int, PredictionOrError] = {}
        for indices, batch in self._predict_with_retry(images, read_file):
            results.update(zip(indices, batch.to_predictions_or_errors(), strict=True))
        return list(results.values())


def _build_arrow_columns(results: Sequence[PredictionOrError], model: Model) -> dict[str, Any]:
    """Return the prediction columns and `error`, with types that do not depend on `results`."""
    import pyarrow as pa  # Optional: without it, `share_model` raises `MissingExtra`.

    label_type = pa.array(_escape_strings(model.classes.tolist())).type
    column_types = {
        "label": label_type,
        "confidence": pa.float64(),
        "unknown": pa.bool_(),
        "novelty": pa.float64(),
        "candidates": pa.list_(label_type),
    }
    if model.good_class is not None:
        column_types["verdict"] = pa.string()
    column_types["error"] = pa.string()
    rows = [
        result._asdict() if isinstance(result, Prediction) else {"error": str(result)}
        for result in results
    ]
    return {
        name: pa.array([_escape_strings(row.get(name)) for row in rows], column_type)
        for name, column_type in column_types.items()
    }


def _escape_strings(value: Any) -> Any:
    """Escape surrogates in a string or a list: Arrow requires valid UTF-8, unlike file names."""
    if isinstance(value, list):
        return [_escape_strings(item) for item in value]
    return escape_surrogates(value) if isinstance(value, str) else value
