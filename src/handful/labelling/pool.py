"""The image pool of a labelling session, which background threads encode."""

import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from handful.core.arrays import BoolArray
from handful.core.examples import compute_example_digest
from handful.encoders.encoder import Encoder
from handful.encoders.features import ContentIds, Features, ImageFeatures, RowIndices
from handful.encoders.lazy_features import LazyFeatures, store_rows
from handful.encoders.presets import EncoderStage
from handful.utils.errors import InputError, to_handful_error
from handful.utils.progress import track_progress

_FIRST_STAGE_BATCH_SIZE = 64
_LATER_STAGE_BATCH_SIZE = 8
_JOIN_TIMEOUT = 5
_BACKGROUND_NICENESS = 5


def lower_thread_priority() -> None:
    """Lower the priority of this thread and its children. Only Linux has per-thread priorities."""
    if sys.platform == "linux":
        os.nice(_BACKGROUND_NICENESS)


def compute_file_signature(path: str) -> str:
    """Hash a file's name and size, which identifies it across moves without reading it."""
    try:
        size = Path(path).stat().st_size
    except OSError:
        size = -1
    return hashlib.blake2b(os.fsencode(f"{Path(path).name} {size}"), digest_size=6).hexdigest()


class ImagePool:
    """A non-blocking `FeatureSource`, which returns only the features that are already computed.

    One thread runs the encoder's first stage on every image, in random order, so that the encoded
    images are always a uniform sample. Another runs the later stages on the requested rows only.

    Attributes:
        paths: The `input_count` input images, then the labelled images from outside the pool.
        keys: By row, the content digest of each encoded file.
        rows: By key, the first row with that content.
        views: By view name, a feature matrix with a row for every path. A row is uninitialized
            until it is encoded.
        has_first_stage, has_all_stages: Masks of the rows that have the views of those stages.
        failure: The message of the error that stopped the encoding, if any.
    """

    def __init__(
        self, encoder: Encoder, image_paths: Sequence[str], labelled_paths: Sequence[str]
    ) -> None:
        self.encoder = encoder
        self.input_count = len(image_paths)
        self.paths = [*image_paths, *labelled_paths]
        self.first_stage_weights = encoder.stages[0].weights
        self.keys: dict[int, str] = {}
        self.rows: dict[str, int] = {}
        self.views: dict[str, Features] = {}
        self.content_ids: dict[str, ContentIds] = {}
        self.errors: dict[int, str] = {}
        self.failure: str | None = None
        self.has_first_stage = np.zeros(len(self), bool)
        is_cascade = len(encoder.stages) > 1
        self.has_all_stages = np.zeros(len(self), bool) if is_cascade else self.has_first_stage
        self._input_rows: dict[str, int] = {}
        self._priority_rows: dict[int, None] = {}  # An ordered set.
        self._prefetch_rows: list[int] = []
        self._state_changed = threading.Condition()
        self._is_stopping = False
        loops = (self._encode_first_stage, self._encode_later_stages)
        self._threads = [
            threading.Thread(target=self._run_worker, args=[stage, loop], daemon=True)
            for stage, loop in zip(encoder.stages, loops, strict=False)
        ]

    def __len__(self) -> int:
        return len(self.paths)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        with self._state_changed:
            self._is_stopping = True
            self._state_changed.notify_all()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(_JOIN_TIMEOUT)  # The thread may be blocked in a download.

    @cached_property
    def file_signatures(self) -> list[str]:
        """The signature of each input image, by row."""
        return [compute_file_signature(path) for path in self.paths[: self.input_count]]

    @property
    def unread_count(self) -> int:
        """The number of images that are neither encoded nor known to be unreadable."""
        with self._state_changed:
            return len(self) - len(self.keys.keys() | self.errors.keys())

    @property
    def priority_queue_length(self) -> int:
        return len(self._priority_rows)

    def get_encoded_rows(self) -> dict[str, int]:
        """Return the row of each encoded input image by key. Duplicate files count once."""
        with self._state_changed:
            return dict(self._input_rows)

    def get_path(self, key: str) -> str | None:
        row = self._input_rows.get(key, self.rows.get(key))
        return None if row is None else self.paths[row]

    def record_read_error(self, row: int, message: str) -> None:
        with self._state_changed:
            self.errors = self.errors | {row: message}
            self._state_changed.notify_all()

    def fetch_views(
        self, views: Iterable[str], rows: RowIndices
    ) -> tuple[ImageFeatures, RowIndices]:
        """Return the `views` of those `rows` that have them already, and those rows."""
        views = list(views)
        rows = rows[self._get_encoded_mask(views)[rows]]
        if not len(rows):
            return ImageFeatures(dict.fromkeys(views, np.empty((0, 0), np.float32))), rows
        features = {name: self.views[name][rows] for name in views}
        content_ids = {name: self.content_ids[name][rows] for name in views}
        return ImageFeatures(features, content_ids), rows

    def request_all_stages(self, rows: Iterable[int]) -> None:
        """Append `rows` to the priority queue of the later encoder stages."""
        with self._state_changed:
            self._priority_rows |= dict.fromkeys(self._filter_incomplete_rows(rows))
            self._state_changed.notify_all()

    def prefetch_all_stages(self, rows: Iterable[int]) -> None:
        """Replace the prefetch queue, which is processed while the priority queue is empty."""
        with self._state_changed:
            self._prefetch_rows = list(rows)
            self._state_changed.notify_all()

    def wait_for_views(self, views: Iterable[str], rows: RowIndices) -> None:
        """Block until each of `rows` has `views` or is known to be unreadable."""
        is_encoded = self._get_encoded_mask(views)
        if is_encoded is not self.has_first_stage:
            self.request_all_stages(rows.tolist())

        def is_complete() -> bool:
            return all(row in self.errors for row in rows[~is_encoded[rows]].tolist())

        with self._state_changed:
            self._state_changed.wait_for(lambda: is_complete() or self.failure or self._is_stopping)
            if not is_complete():
                raise InputError(self.failure or "Stopped before the images were encoded.")

    def _get_encoded_mask(self, views: Iterable[str]) -> BoolArray:
        is_first_stage = set(views) <= self.first_stage_weights.keys()
        return self.has_first_stage if is_first_stage else self.has_all_stages

    def _filter_incomplete_rows(self, rows: Iterable[int]) -> list[int]:
        return [row for row in rows if not (self.has_all_stages[row] or row in self.errors)]

    def _run_worker(self, stage: EncoderStage, run_loop: Callable[[], None]) -> None:
        lower_thread_priority()
        try:
            # The backbones are loaded first, so that a download shows its progress.
            for name in stage.backbone_names:
                self.encoder.load_backbone(name)
            with track_progress("", 0):  # Silences the progress of the nested work.
                run_loop()
        except Exception as error:
            handful_error = to_handful_error(error)
            with self._state_changed:
                self.failure = str(handful_error or f"Encoding failed: {error!r}")
                self._state_changed.notify_all()
            if not handful_error:
                raise

    def _encode_first_stage(self) -> None:
        shuffled_rows = np.random.default_rng(0).permutation(self.input_count).tolist()
        rows = [*range(self.input_count, len(self)), *shuffled_rows]
        for start in range(0, len(rows), _FIRST_STAGE_BATCH_SIZE):
            if self._is_stopping:
                return
            self._encode_rows(
                rows[start : start + _FIRST_STAGE_BATCH_SIZE], self.first_stage_weights
            )

    def _encode_later_stages(self) -> None:
        while not self._is_stopping:
            with self._state_changed:
                priority_rows = self._filter_incomplete_rows(self._priority_rows)
                self._priority_rows = dict.fromkeys(priority_rows)
                self._prefetch_rows = self._filter_incomplete_rows(self._prefetch_rows)
                rows = list(dict.fromkeys([*priority_rows, *self._prefetch_rows]))
                if not rows and not self._is_stopping:
                    self._state_changed.wait()
            if rows:
                self._encode_rows(rows[:_LATER_STAGE_BATCH_SIZE], self.encoder.weights)

    def _encode_rows(self, rows: list[int], views: Iterable[str]) -> None:
        source = LazyFeatures(self.encoder, [self.paths[row] for row in rows])
        features, readable_indices = source.fetch_views(views, np.arange(len(rows)))
        errors = {rows[index]: message for index, message in source.errors.items()}
        encoded_rows = np.array(rows)[readable_indices]
        keys = {}
        for row in encoded_rows.tolist():
            try:
                keys[row] = self.keys.get(row) or compute_example_digest(self.paths[row])
            except OSError as error:
                errors[row] = f"{self.paths[row]}: {error.strerror}"
        with self._state_changed:
            for name, view in features.views.items():
                store_rows(self.views, name, encoded_rows, view, len(self))
                store_rows(
                    self.content_ids, name, encoded_rows, features.content_ids[name], len(self)
                )
            self.errors = self.errors | errors  # Copy on write: readers hold no lock.
            self._get_encoded_mask(views)[list(keys)] = True
            for row, key in keys.items():
                self.keys[row] = key
                self.rows.setdefault(key, row)
                if row < self.input_count:
                    self._input_rows.setdefault(key, row)
            self._state_changed.notify_all()


class PoolSubset:
    """A `FeatureSource` over `rows` of `pool`. With `wait`, it blocks until they are encoded."""

    def __init__(self, pool: ImagePool, rows: RowIndices, *, wait: bool = False) -> None:
        self._pool = pool
        self._rows = rows
        self._wait = wait
        self.errors: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def fetch_views(
        self, views: Iterable[str], rows: RowIndices
    ) -> tuple[ImageFeatures, RowIndices]:
        views = list(views)
        pool_rows = self._rows[rows]
        if self._wait:
            self._pool.wait_for_views(views, pool_rows)
        features, encoded_rows = self._pool.fetch_views(views, pool_rows)
        return features, rows[np.isin(pool_rows, encoded_rows)]
