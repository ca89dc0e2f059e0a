"""Persistent annotations: one SQLite file in the model directory, with atomic, durable writes."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import msgspec
from filelock import FileLock, Timeout

from handful.labelling.annotations import Annotation
from handful.labelling.store_format import (
    ANNOTATION_TABLE,
    FORMAT_VERSION,
    METADATA_TABLE,
    STORED_KINDS,
    MetadataKey,
    StoredAnnotation,
    StoredEntry,
)
from handful.utils.errors import InputError

STORE_FILE_NAME = "labelling.sqlite"
_LOCK_FILE_NAME = ".labelling-lock"
_RUNTIME_KINDS = {stored_kind: kind for kind, stored_kind in STORED_KINDS.items()}
_PERMISSION_ADVICE = "Check that the model directory still exists and that you can write to it."
_ADVICE_BY_ERROR_CODE = {
    sqlite3.SQLITE_FULL: "Free some disk space.",
    sqlite3.SQLITE_READONLY: _PERMISSION_ADVICE,
    sqlite3.SQLITE_CANTOPEN: _PERMISSION_ADVICE,
}
_DEFAULT_ADVICE = (
    "Check the disk's free space. If the model directory is on a network share, reconnect it, or "
    "pass a local directory as `model`."
)


@dataclass(frozen=True)
class AnnotationEntry:
    """An image's annotation in the store.

    Attributes:
        path: Relative to the model directory, like the paths of the model's examples.
        sequence_number: Larger for a later annotation.
        is_pending: The saved model does not include this annotation yet. Once it does, the model
            takes precedence, so that commands such as `handful add` can change the label.
    """

    annotation: Annotation
    path: str
    sequence_number: int
    is_pending: bool = True

    @classmethod
    def from_stored(cls, stored: StoredEntry) -> Self:
        annotation = Annotation(_RUNTIME_KINDS[stored.annotation.kind], stored.annotation.label)
        return cls(annotation, stored.path, stored.sequence_number, stored.is_pending)

    def to_stored(self) -> StoredEntry:
        annotation = StoredAnnotation(STORED_KINDS[self.annotation.kind], self.annotation.label)
        return StoredEntry(annotation, self.path, self.sequence_number, self.is_pending)


class AnnotationStore:
    """The SQLite store of `model_directory`, locked for this process. It is not thread-safe."""

    def __init__(self, model_directory: Path) -> None:
        self.path = model_directory / STORE_FILE_NAME
        model_directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(model_directory / _LOCK_FILE_NAME, timeout=0, thread_local=False)
        with ExitStack() as stack, self._wrap_errors("open"):
            try:
                stack.enter_context(lock)
            except Timeout:
                raise InputError(
                    f"Another `handful label` process has locked {model_directory}. Use its page, "
                    "or stop it."
                ) from None
            # The file lock above already excludes other writers. SQLite's byte-range locks fail
            # on CIFS mounts with "database is locked", so they are disabled.
            uri = f"file:{quote(os.fsencode(self.path), safe='')}?nolock=1"
            connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
            self._database = stack.enter_context(closing(connection))
            self._initialize_schema()
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def read_entries(self) -> dict[str, AnnotationEntry]:
        """Return every entry, by image key."""
        with self._wrap_errors("read"):
            rows = self._database.execute(f"SELECT key, value FROM {ANNOTATION_TABLE}")
            return {
                key: AnnotationEntry.from_stored(msgspec.convert(json.loads(value), StoredEntry))
                for key, value in rows
            }

    def read_metadata[Value](self, key: MetadataKey[Value]) -> Value | None:
        """Return the value that is stored under `key`, or None."""
        with self._wrap_errors("read"):
            query = f"SELECT value FROM {METADATA_TABLE} WHERE key = ?"
            row = self._database.execute(query, [key.name]).fetchone()
            return msgspec.convert(json.loads(row[0]), key.value_type) if row else None

    def write_metadata[Value](self, key: MetadataKey[Value], value: Value) -> None:
        self.write_transaction({}, {key: value})

    def write_transaction(
        self, entries: Mapping[str, AnnotationEntry], metadata: Mapping[MetadataKey[Any], object]
    ) -> None:
        """Insert or replace `entries` and `metadata` atomically, and sync them to disk."""
        values_by_table: dict[str, Mapping[str, object]] = {
            ANNOTATION_TABLE: {key: entry.to_stored() for key, entry in entries.items()},
            METADATA_TABLE: {key.name: value for key, value in metadata.items()},
        }
        with self._wrap_errors("write"), self._database:
            for table, values in values_by_table.items():
                # Unlike msgspec's encoder, `json` escapes the surrogates of non-UTF-8 file names.
                rows = [
                    (key, json.dumps(msgspec.to_builtins(value))) for key, value in values.items()
                ]
                self._database.executemany(f"REPLACE INTO {table} VALUES (?, ?)", rows)

    def _initialize_schema(self) -> None:
        [version] = self._database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade handful to open it."
            )
        columns = "(key TEXT PRIMARY KEY, value TEXT NOT NULL)"
        # Without EXTRA, a power failure just after a commit can roll it back.
        self._database.executescript(
            f"""PRAGMA synchronous = EXTRA;
            CREATE TABLE IF NOT EXISTS {ANNOTATION_TABLE} {columns};
            CREATE TABLE IF NOT EXISTS {METADATA_TABLE} {columns};
            PRAGMA user_version = {FORMAT_VERSION};"""
        )

    @contextmanager
    def _wrap_errors(self, operation: str) -> Iterator[None]:
        """Convert database and decoding errors to an `InputError` that names `operation`."""
        try:
            yield
        except sqlite3.OperationalError as error:
            primary_code = error.sqlite_errorcode & 0xFF
            advice = _ADVICE_BY_ERROR_CODE.get(primary_code, _DEFAULT_ADVICE)
            raise InputError(f"Cannot {operation} {self.path}: {error}. {advice}") from error
        except (sqlite3.DatabaseError, json.JSONDecodeError, msgspec.ValidationError) as error:
            raise InputError(
                f"{self.path} is corrupt: {error}. Move it elsewhere to continue from the saved "
                "model."
            ) from error
