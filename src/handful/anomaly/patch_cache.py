"""Patch features of image files, for a caller that scores the same files repeatedly."""

import os
import tempfile
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np

from handful.anomaly.patches import ImagePatches
from handful.encoders.file_signatures import get_file_state
from handful.utils.cache import get_size_limit


class PatchCache:
    """A thread-safe cache in an anonymous temporary file, bounded by the cache's size limit."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it.
        self._lock = threading.Lock()
        self._entries: dict[Hashable, tuple[int, tuple[int, ...], tuple[int, int]]] = {}
        self._size_limit = get_size_limit()

    def close(self) -> None:
        self._file.close()

    def load_patches(
        self, encode_image: Callable[[Any], ImagePatches], settings: object, image: Any
    ) -> ImagePatches:
        """Return `encode_image(image)`, from the cache if the file and `settings` are unchanged."""
        try:
            key = (os.fspath(image), get_file_state(Path(image).stat()), settings)
        except (TypeError, OSError):  # Not a file; the encoder reports a missing one.
            return encode_image(image)
        with self._lock:
            if entry := self._entries.get(key):
                offset, shape, grid = entry
                features = np.empty(shape, np.int8)
                self._file.seek(offset)
                self._file.readinto(features.data)
                return ImagePatches(features, grid)
        patches = encode_image(image)
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            if offset + patches.features.nbytes <= self._size_limit:
                self._file.write(patches.features.tobytes())
                self._entries[key] = (offset, patches.features.shape, patches.grid)
        return patches
