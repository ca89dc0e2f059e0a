"""The stages that a job runs on the workers. An input row has the fields of `PendingImage`.

Messages and predictions are transferred as JSON: Arrow strings must be valid UTF-8, which file
names and labels need not be.
"""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple, Self

import pyarrow as pa
from PIL import Image

from handful.core.predictions import Prediction
from handful.data.images.sources import FailedImage
from handful.distributed.checkpoint import serialize_predictions
from handful.distributed.storage_errors import StorageError
from handful.distributed.stores import MAX_CONCURRENT_REQUESTS, ImageStore
from handful.distributed.worker import PredictionWorker, SharedModel, attach_file_name
from handful.outputs.results import build_result_batch
from handful.utils.errors import UnreadableImage

type _Row = dict[str, Any]


class TaskResult(NamedTuple):
    """The result of one batch.

    Attributes:
        predictions: Pairs of an image ID and its serialized prediction.
        read_errors: Pairs of an image ID and its error message. Empty after a storage error.
        storage_errors: The messages of storage failures, which stop the job.
        warnings: The messages that the worker logged.
    """

    predictions: list[tuple[int, str]]
    read_errors: list[tuple[int, str]]
    storage_errors: list[str]
    warnings: list[str]

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(*json.loads(text))


def read_files(batch: Any, stores: Sequence[ImageStore]) -> Iterator[Any]:
    """Yield slices of `batch` with the columns `content`, `read_error` and `storage_error`.

    A storage error ends the batch. Ray's reader would fail the whole batch for one unreadable file.
    """

    def read_row(row: _Row) -> tuple[bytes | None, str | None, str | None]:
        try:
            return _read_image(row, stores), None, None
        except UnreadableImage as error:
            return None, json.dumps(str(error)), None
        except StorageError as error:
            return None, None, json.dumps(str(error))

    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        for start in range(0, len(batch), MAX_CONCURRENT_REQUESTS):
            table = batch.slice(start, MAX_CONCURRENT_REQUESTS)
            results = pool.map(read_row, table.to_pylist())
            contents, read_errors, storage_errors = zip(*results, strict=True)
            table = table.append_column("content", pa.array(contents, pa.large_binary()))
            table = table.append_column("read_error", pa.array(read_errors, pa.string()))
            yield table.append_column("storage_error", pa.array(storage_errors, pa.string()))
            if any(storage_errors):
                return


class PredictionStage(PredictionWorker):
    """Maps a batch to one row, whose column `result` is a `TaskResult` as JSON.

    It opens the paths itself unless the batch comes from `read_files`.
    """

    def __init__(
        self,
        model: SharedModel,
        coverage: float,
        with_probabilities: bool,
        stores: Sequence[ImageStore],
    ) -> None:
        super().__init__(model, coverage)
        self._stores = stores
        self._with_probabilities = with_probabilities
        Image.MAX_IMAGE_PIXELS = None  # As on the driver, handful's pixel limit applies instead.
        self._log_handler = BufferingHandler(capacity=1000)
        logging.getLogger("handful").addHandler(self._log_handler)

    def __call__(self, batch: Any) -> Any:
        rows = batch.to_pylist()
        storage_errors = [
            json.loads(row["storage_error"]) for row in rows if row.get("storage_error")
        ]
        rows = [row for row in rows if not row.get("storage_error")]
        predictions: dict[int, str] = {}
        read_errors: dict[int, str] = {}
        try:
            for image_id, outcome in self._predict_rows(rows):
                if isinstance(outcome, UnreadableImage):
                    read_errors[image_id] = str(outcome)
                else:
                    predictions[image_id] = outcome
                    read_errors.pop(image_id, None)
        except StorageError as error:
            storage_errors.append(str(error))
        result = TaskResult(
            predictions=list(predictions.items()),
            read_errors=[] if storage_errors else list(read_errors.items()),
            storage_errors=storage_errors,
            warnings=[record.getMessage() for record in self._log_handler.buffer],
        )
        self._log_handler.flush()
        return pa.table({"result": [json.dumps(result)]})

    def _predict_rows(self, rows: list[_Row]) -> Iterator[tuple[int, str | UnreadableImage]]:
        """Yield each image ID with its serialized prediction or its error, again after a retry."""

        def read_file(index: int) -> bytes:
            return _read_image(rows[index], self._stores)

        if not rows:
            return
        images = [_get_image_source(row) for row in rows]
        for indices, batch in self._predict_with_retry(images, read_file):
            serialized_predictions = serialize_predictions(
                build_result_batch(batch, with_probabilities=self._with_probabilities)
            )
            for index, outcome in zip(indices, batch.to_predictions_or_errors(), strict=True):
                if isinstance(outcome, Prediction):
                    yield rows[index]["image_id"], next(serialized_predictions)
                else:
                    yield rows[index]["image_id"], outcome


def _read_image(row: _Row, stores: Sequence[ImageStore]) -> bytes:
    return stores[row["store_index"]].read_image(os.fsdecode(row["path"]))


def _get_image_source(row: _Row) -> Any:
    path = os.fsdecode(row["path"])
    if row.get("read_error"):
        return FailedImage(path, json.loads(row["read_error"]))
    return attach_file_name(row["content"], path) if "content" in row else path
