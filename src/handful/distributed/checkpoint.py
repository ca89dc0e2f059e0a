"""The SQLite checkpoint of a job. Recording is idempotent, so a retried task adds no duplicate."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from handful.core.predictions import Prediction
from handful.distributed.stores import ListedImage
from handful.outputs.results import ResultBatch
from handful.utils.errors import InputError

_COMMIT_INTERVAL_SECONDS = 1.0
_ROWS_PER_BATCH = 1024
# `job` (the job digest) and `answers` (the serialized predictions) persist between runs, so their
# names are a stored format. `images` is the current run's listing, in order.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS job (identity TEXT);
CREATE TABLE IF NOT EXISTS answers (
    path BLOB PRIMARY KEY, version TEXT, answer TEXT
) WITHOUT ROWID;
DROP TABLE IF EXISTS images;
CREATE TABLE images (
    image_id INTEGER PRIMARY KEY, store_index INTEGER, path BLOB UNIQUE, version TEXT, error TEXT
);
COMMIT;
"""
_FROM_IMAGES = "FROM images LEFT JOIN answers USING (path, version)"
_FROM_PENDING_IMAGES = f"{_FROM_IMAGES} WHERE answer IS NULL ORDER BY image_id"
_FROM_PREDICTED_IMAGES = f"{_FROM_IMAGES} WHERE answer IS NOT NULL ORDER BY image_id"


class PendingImage(NamedTuple):
    """A listed image without a prediction. `path` is bytes, since it need not be valid UTF-8."""

    image_id: int
    store_index: int
    path: bytes


def serialize_predictions(batch: ResultBatch) -> Iterator[str]:
    """Yield each row of `batch`, without its path, as JSON for `record_prediction`."""
    for row, prediction in enumerate(batch.predictions):
        extra = {name: column[row] for name, column in batch.extra.items()}
        yield json.dumps([prediction[1:], batch.is_example[row], extra])


class JobCheckpoint:
    """The images that a job has listed, with their predictions and read errors."""

    def __init__(self, database: sqlite3.Connection, job_digest: str) -> None:
        """Lock `database`, and delete predictions that were recorded under another `job_digest`."""
        self._database = database
        self._last_commit_time = time.monotonic()
        database.executescript(_SCHEMA)
        if database.execute("SELECT identity FROM job").fetchone() != (job_digest,):
            database.executescript("DELETE FROM answers; DELETE FROM job;")
            database.execute("INSERT INTO job VALUES (?)", (job_digest,))

    def add_images(self, store_index: int, images: Iterable[ListedImage]) -> None:
        """Append `images` to the listing, ignoring paths that it already contains."""
        self._database.executemany(
            "INSERT OR IGNORE INTO images (store_index, path, version) VALUES (?, ?, ?)",
            ((store_index, os.fsencode(path), version) for path, version in images),
        )
        self._database.commit()

    def count_images(self) -> tuple[int, int]:
        """Return the number of listed images, and the number of those with a prediction."""
        return self._database.execute(f"SELECT count(*), count(answer) {_FROM_IMAGES}").fetchone()

    def has_images(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM images LIMIT 1").fetchone())

    def has_predictions(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM answers LIMIT 1").fetchone())

    def iter_pending_images(self) -> Iterator[PendingImage]:
        """Iterate over the images without a prediction. Every run retries the unreadable ones."""
        query = f"SELECT image_id, store_index, path {_FROM_PENDING_IMAGES}"
        return map(PendingImage._make, self._database.execute(query))

    def record_prediction(self, image_id: int, serialized_prediction: str) -> None:
        self._database.execute(
            "INSERT OR REPLACE INTO answers SELECT path, version, ? FROM images WHERE image_id = ?",
            (serialized_prediction, image_id),
        )

    def record_read_error(self, image_id: int, message: str) -> None:
        query = "UPDATE images SET error = ? WHERE image_id = ?"
        self._database.execute(query, (json.dumps(message), image_id))

    def commit_if_due(self) -> None:
        if time.monotonic() - self._last_commit_time >= _COMMIT_INTERVAL_SECONDS:
            self._database.commit()
            self._last_commit_time = time.monotonic()

    def list_read_errors(self) -> list[str]:
        """Return a `path: cause` message for every image without a prediction."""
        return [
            json.loads(error) if error else f"{os.fsdecode(path)}: Ray returned no prediction"
            for path, error in self._database.execute(f"SELECT path, error {_FROM_PENDING_IMAGES}")
        ]

    def iter_result_batches(self) -> Iterator[ResultBatch]:
        """Yield the predictions in listing order."""
        cursor = self._database.execute(f"SELECT path, answer {_FROM_PREDICTED_IMAGES}")
        while rows := cursor.fetchmany(_ROWS_PER_BATCH):
            predictions = []
            example_flags = []
            extra_columns: dict[str, list[float]] = {}
            for path, serialized_prediction in rows:
                fields, is_example, extra = json.loads(serialized_prediction)
                predictions.append(Prediction(os.fsdecode(path), *fields))
                example_flags.append(is_example)
                for name, value in extra.items():
                    extra_columns.setdefault(name, []).append(value)
            yield ResultBatch(predictions, extra_columns, is_example=example_flags)


@contextmanager
def open_checkpoint(path: Path, job_digest: str) -> Iterator[JobCheckpoint]:
    """Open or create a checkpoint. It is deleted unless the body raises and it has predictions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    should_delete = False
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            checkpoint = JobCheckpoint(database, job_digest)
            try:
                yield checkpoint
            except BaseException:
                database.commit()
                should_delete = not checkpoint.has_predictions()
                raise
            should_delete = True
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            raise InputError(
                f"Another job is writing the same output, and has locked {path}. Wait for it to "
                "finish, or pass another `output`."
            ) from error
        raise InputError(f"Cannot write the job's checkpoint {path}: {error}.") from error
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"The checkpoint {path} is corrupt. Delete it to restart the job."
        ) from error
    finally:
        if should_delete:
            path.unlink(missing_ok=True)
