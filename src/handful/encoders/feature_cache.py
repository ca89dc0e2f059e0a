"""Feature caches, keyed by encoder and image content: one in SQLite and one in memory.

Processes share the SQLite file. It also maps file signatures to content digests, so that an
unchanged file is not read again.
"""

import json
import logging
import math
import os
import sqlite3
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from handful.encoders.features import Features
from handful.utils import cache

logger = logging.getLogger(__name__)

MEMORY_CACHE_BYTES = 64 * 10**6

_WRITES_PER_COMMIT = 256
_SIGNATURE_PREFIX = b"file"
# Rows whose features are followed by JSON warnings have separate keys, so that older releases,
# which may share the cache, never read them.
_WARNINGS_SUFFIX = b"+notices"
# A process normally holds the lock for a few milliseconds. After one timeout, this process stops
# waiting for the lock until the cooldown has passed.
_LOCK_TIMEOUT_SECONDS = 0.5
_COOLDOWN_SECONDS = 300
_cooldown_deadlines: dict[Path, float] = {}
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, day INTEGER, crc INTEGER, data BLOB);
CREATE INDEX IF NOT EXISTS by_day ON features (day);
"""


class CacheNamespace(Protocol):
    """The producer of cached features: its fingerprint, and the shape of one entry."""

    @property
    def fingerprint(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


class FeatureCache:
    """A thread-safe LRU cache on disk. Corruption, a lock or a full disk only cause misses."""

    def __init__(self, encoder: CacheNamespace) -> None:
        self._prefix = bytes.fromhex(encoder.fingerprint)[:16]
        self._shape = encoder.shape
        self._path = cache.get_directory("features") / "handful-features-1.sqlite"
        self._max_bytes = cache.get_size_limit()
        self._today = int(time.time() // 86400)
        self._pending_rows: list[tuple[bytes, int, int, bytes]] = []
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._has_schema = False
        with self._lock_and_handle_errors():
            cache.create_private_directory("features")
            # O_EXCL, because closing a descriptor of an open database would release its locks.
            with suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, cache.FILE_MODE))
            cache.make_private(self._path)
            timeout = 0 if self._is_in_cooldown() else _LOCK_TIMEOUT_SECONDS
            self._database = sqlite3.connect(self._path, timeout=timeout, check_same_thread=False)

    def get(self, digest: bytes) -> Features | None:
        data = self._read_entry(self._prefix + digest)
        return None if data is None else np.frombuffer(data, np.float32).reshape(self._shape)

    def get_with_warnings(self, digest: bytes) -> tuple[Features, Sequence[str]] | None:
        if (features := self.get(digest)) is not None:
            return features, ()
        if (data := self._read_entry(self._prefix + digest + _WARNINGS_SUFFIX)) is None:
            return None
        features = np.frombuffer(data, np.float32, math.prod(self._shape)).reshape(self._shape)
        return features, json.loads(data[features.nbytes :])

    def put(self, digest: bytes, features: Features, warnings: Sequence[str] = ()) -> None:
        """Store `features` and the decoder's `warnings`, which `get_with_warnings` returns."""
        key = self._prefix + digest
        data = features.tobytes()
        if warnings:
            key += _WARNINGS_SUFFIX
            data += json.dumps(warnings).encode()
        self._queue_write(key, data)

    def get_digest(self, signature: bytes) -> bytes | None:
        return self._read_entry(_SIGNATURE_PREFIX + signature)

    def put_digest(self, signature: bytes, digest: bytes) -> None:
        self._queue_write(_SIGNATURE_PREFIX + signature, digest)

    def _read_entry(self, key: bytes) -> bytes | None:
        row = None
        with self._lock_and_handle_errors():
            if database := self._get_connection():
                query = "SELECT day, crc, data FROM features WHERE key = ?"
                row = database.execute(query, (key,)).fetchone()
        if row is None:
            return None
        day, crc, data = row
        if not isinstance(data, bytes) or zlib.crc32(key + data) != crc:
            return None
        if day != self._today:  # Updates the LRU timestamp, at most once a day.
            self._queue_write(key, data)
        return data

    def _queue_write(self, key: bytes, data: bytes) -> None:
        with self._lock_and_handle_errors():
            self._pending_rows.append((key, self._today, zlib.crc32(key + data), data))
            if len(self._pending_rows) >= _WRITES_PER_COMMIT:
                self._flush_writes()

    def close(self) -> None:
        with self._lock_and_handle_errors():
            self._flush_writes()
        self._disconnect()

    def _flush_writes(self) -> None:
        rows = self._pending_rows
        self._pending_rows = []
        if not (rows and (database := self._get_connection())):
            return
        with database:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", rows)
        while self._path.stat().st_size > self._max_bytes:
            with database:
                evicted = database.execute(
                    "DELETE FROM features WHERE rowid IN "
                    "(SELECT rowid FROM features ORDER BY day, rowid LIMIT ?)",
                    (_WRITES_PER_COMMIT,),
                )
            if not evicted.rowcount:
                break

    def _get_connection(self) -> sqlite3.Connection | None:
        """Return the connection. Creating the schema needs the lock, so each call retries it."""
        if self._database and not self._has_schema:
            # fsync would double the time of a small call, and a torn write fails its checksum.
            self._database.execute("PRAGMA synchronous = OFF")
            if not self._database.execute("PRAGMA index_info(by_day)").fetchone():
                self._database.executescript(_SCHEMA)
            self._has_schema = True
        return self._database

    def _is_in_cooldown(self) -> bool:
        return time.monotonic() < _cooldown_deadlines.get(self._path, -math.inf)

    def _start_cooldown(self) -> None:
        if not self._is_in_cooldown():
            _cooldown_deadlines[self._path] = time.monotonic() + _COOLDOWN_SECONDS
            logger.warning(
                "Continuing without the feature cache %s while another process locks it.",
                self._path,
            )
        if self._database:
            self._database.execute("PRAGMA busy_timeout = 0")

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    @contextmanager
    def _lock_and_handle_errors(self) -> Iterator[None]:
        """Hold the thread lock, and log database and file errors instead of raising them."""
        with self._lock:
            try:
                yield
            except (OSError, sqlite3.OperationalError) as error:
                if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    self._start_cooldown()
                    return
                self._disconnect()
                logger.warning("Continuing without the feature cache %s: %s", self._path, error)
            except sqlite3.DatabaseError:
                self._disconnect()
                logger.warning("The feature cache %s was corrupt and will be rebuilt.", self._path)
                with suppress(OSError):
                    cache.clear("features")


class MemoryCache:
    """A thread-safe LRU cache of at most `MEMORY_CACHE_BYTES` of features.

    It holds the features of in-memory images, which may be private uploads and so stay off disk.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, Features] = OrderedDict()
        self._size_bytes = 0

    def get(self, key: Hashable) -> Features | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, features: Features) -> None:
        with self._lock:
            if key in self._entries:
                return
            self._entries[key] = features.copy()  # A view would keep its whole batch alive.
            self._size_bytes += features.nbytes
            while self._size_bytes > MEMORY_CACHE_BYTES:
                self._size_bytes -= self._entries.popitem(last=False)[1].nbytes


memory_cache = MemoryCache()

if hasattr(os, "register_at_fork"):  # Another thread may hold the lock during the fork.
    os.register_at_fork(after_in_child=memory_cache.clear)
