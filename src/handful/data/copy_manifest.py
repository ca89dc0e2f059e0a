"""The manifest that records which files in a sorted directory are handful's copies.

It is an append-only JSON Lines file in which a later entry replaces an earlier one. An entry is
written before the change that it describes, and is trusted only while the file has the recorded
digest. A crash or a lost line therefore never causes a user's file to be treated as a copy.

The JSON keys in `_serialize_entry` and `CopyManifest._replay_line` are a stored format.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

from handful.utils.errors import InputError

MANIFEST_NAME = ".handful-copies"
TEMPORARY_NAME = ".handful-draft"
MANIFEST_VERSION = 1

# "made": created by handful. "found": already present. "user": moved or added by the user.
Origin = Literal["made", "found", "user"]


class CopySource(NamedTuple):
    """An image's path relative to the sorted directory, and its SHA-256 digest.

    A modified image is a different source.
    """

    path: str
    digest: str


class CopyEntry(NamedTuple):
    """A file in the sorted directory that had the content of `source` when it was recorded."""

    relative_path: str
    source: CopySource
    origin: Origin

    @property
    def directory(self) -> str:
        return get_top_directory(self.relative_path)


class DirectoryEntry(NamedTuple):
    """The directory of `label`, or of unknown images if `label` is None.

    `is_managed` is True if handful created the directory, and so may remove it once it is empty.
    """

    name: str
    label: str | None
    is_managed: bool


def get_top_directory(relative_path: str) -> str:
    """Return the first component of `relative_path`, or "" for a file in the root."""
    return relative_path.partition("/")[0] if "/" in relative_path else ""


def is_sorted_directory(directory: str | Path) -> bool:
    """Return whether `directory` contains a copy manifest."""
    return os.path.isfile(os.path.join(directory, MANIFEST_NAME))  # noqa: PTH113, PTH118


class CopyManifest:
    """The manifest of the sorted directory `root`, indexed by relative path and by source."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.copies: dict[str, CopyEntry] = {}
        self.directories: dict[str, DirectoryEntry] = {}
        self._by_source: defaultdict[CopySource, dict[str, CopyEntry]] = defaultdict(dict)
        self._real_root = os.path.realpath(root)
        self._path = root / MANIFEST_NAME
        self._needs_compaction = False
        if is_sorted_directory(root):
            for line in self._path.read_bytes().splitlines():
                self._replay_line(line)

    def compute_relative_path(self, path: str | Path) -> str:
        """Return `path` relative to `root`, which stays valid if both are moved together."""
        resolved_path = os.path.realpath(path)
        with suppress(ValueError):  # No relative path exists to another Windows drive.
            resolved_path = os.path.relpath(resolved_path, self._real_root)
        return resolved_path.replace(os.sep, "/")

    def get_copies(self, source: CopySource) -> list[CopyEntry]:
        return list(self._by_source.get(source, {}).values())

    def list_sources(self) -> list[CopySource]:
        return [source for source, copies in self._by_source.items() if copies]

    def add_entries(self, *entries: CopyEntry | DirectoryEntry) -> None:
        self._append_lines(map(_serialize_entry, entries))
        for entry in entries:
            self._index_entry(entry)

    def remove_entry(self, relative_path: str) -> None:
        self._append_lines([{"forget": relative_path}])
        self._unindex_copy(relative_path)

    def compact_file(self) -> None:
        """Rewrite the file atomically without superseded entries."""
        if self._needs_compaction:
            entries: list[CopyEntry | DirectoryEntry] = [
                *self.directories.values(),
                *self.copies.values(),
            ]
            temporary_path = self.root / TEMPORARY_NAME
            temporary_path.write_bytes(
                _encode_lines([{"version": MANIFEST_VERSION}, *map(_serialize_entry, entries)])
            )
            temporary_path.replace(self._path)

    def _append_lines(self, lines: Iterable[dict[str, Any]]) -> None:
        with self._path.open("ab") as stream:
            stream.write(_encode_lines(lines))
        self._needs_compaction = True

    def _replay_line(self, line: bytes) -> None:
        try:
            fields = json.loads(line)
        except ValueError:  # Truncated by a crash or a full disk.
            return
        match fields:
            case {"version": int(version)} if version > MANIFEST_VERSION:
                raise InputError(
                    f"{self._path} has format version {version}, from a later release. "
                    "Upgrade handful to use it."
                )
            case {"forget": str(relative_path)}:
                self._unindex_copy(relative_path)
            case {"folder": str(name), "label": str() | None as label, "made": bool(is_managed)}:
                if _is_inside_root(name):
                    self._index_entry(DirectoryEntry(name, label, is_managed))
            case {
                "copy": str(relative_path),
                "source": str(path),
                "sha256": str(digest),
                "origin": "made" | "found" | "user" as origin,
            } if _is_inside_root(relative_path):
                self._index_entry(CopyEntry(relative_path, CopySource(path, digest), origin))

    def _index_entry(self, entry: CopyEntry | DirectoryEntry) -> None:
        if isinstance(entry, DirectoryEntry):
            self.directories[entry.name] = entry
        else:
            self._unindex_copy(entry.relative_path)
            self.copies[entry.relative_path] = entry
            self._by_source[entry.source][entry.relative_path] = entry

    def _unindex_copy(self, relative_path: str) -> None:
        if copy := self.copies.pop(relative_path, None):
            del self._by_source[copy.source][relative_path]


def _is_inside_root(relative_path: str) -> bool:
    path = PurePath(relative_path)
    return (
        bool(path.parts)
        and not path.anchor
        and ".." not in path.parts
        and "\0" not in relative_path
    )


def _serialize_entry(entry: CopyEntry | DirectoryEntry) -> dict[str, Any]:
    if isinstance(entry, DirectoryEntry):
        return {"folder": entry.name, "label": entry.label, "made": entry.is_managed}
    path, digest = entry.source
    return {"copy": entry.relative_path, "source": path, "sha256": digest, "origin": entry.origin}


def _encode_lines(lines: Iterable[dict[str, Any]]) -> bytes:
    # The newline comes first, so that a truncated line does not corrupt the next one.
    return "".join(f"\n{json.dumps(line)}" for line in lines).encode()
