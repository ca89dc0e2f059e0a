"""Resolve the image paths in a table to files."""

import filecmp
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from handful.data.text import escape_surrogates, normalize_name
from handful.utils.errors import InputError

logger = logging.getLogger(__name__)

_SAMPLE_SIZE = 200


class FileFinder:
    """Finds a file whose path uses another system's separators or Unicode normalisation.

    A name that is not valid UTF-8 is also found by its escaped or lossily decoded form.
    """

    def __init__(self) -> None:
        self._names_by_directory: dict[Path, dict[str, list[str]]] = {}

    def find_file(self, base_directory: Path, cell: str) -> Path | None:
        """Return the file that `cell` names relative to `base_directory`, or None."""
        with suppress(OSError, ValueError):  # For example, a cell too long to be a path.
            for text in dict.fromkeys((cell, cell.replace("\\", "/"))):
                if (base_directory / text).is_file():
                    return base_directory / text
                may_differ = not text.isascii() or "\\x" in text
                if (
                    may_differ
                    and (path := self._match_unicode_form(base_directory / text)).is_file()
                ):
                    return path
        return None

    def _match_unicode_form(self, path: Path) -> Path:
        """Return `path` with each missing component replaced by its unique equivalent on disk."""
        if path.exists() or path.parent == path:
            return path
        directory = self._match_unicode_form(path.parent)
        if directory not in self._names_by_directory:
            self._names_by_directory[directory] = {}
            for entry in directory.iterdir() if directory.is_dir() else ():
                lossy_name = os.fsencode(entry.name).decode(errors="replace")
                for name in {entry.name, escape_surrogates(entry.name), lossy_name}:
                    self._names_by_directory[directory].setdefault(normalize_name(name), []).append(
                        entry.name
                    )
        matches = self._names_by_directory[directory].get(normalize_name(path.name), [])
        return directory / (matches[0] if len(matches) == 1 else path.name)


def choose_base_directory(
    table_path: Path,
    selected_cells: Sequence[str],
    all_cells: Sequence[str],
    finder: FileFinder,
    *,
    is_result: bool,
) -> Path:
    """Return the directory against which the table's relative paths are resolved.

    For a user-written table, this is normally the table's directory. In a result file, paths are
    relative to the working directory of the command that wrote it, which is not recorded, so the
    current directory and the table's ancestors are also tried.

    Raises:
        InputError: If one of `selected_cells` resolves to different files in two candidates.
    """
    selected_cells = [cell for cell in selected_cells if not Path(cell).is_absolute()]
    relative_cells = [cell for cell in all_cells if cell and not Path(cell).is_absolute()]
    sample = {
        *selected_cells[:_SAMPLE_SIZE],
        *relative_cells[:: len(relative_cells) // _SAMPLE_SIZE + 1],
    }

    def count_existing_files(base_directory: Path) -> int:
        return sum(finder.find_file(base_directory, cell) is not None for cell in sample)

    table_directory = table_path.parent
    resolved_directory = table_path.parent.resolve()
    if not selected_cells or (
        (not is_result or resolved_directory == Path.cwd())
        and count_existing_files(table_directory)
    ):
        return table_directory
    candidates = {resolved_directory: table_directory}
    for base_directory in (Path(), *resolved_directory.parents):
        candidates.setdefault(base_directory.resolve(), base_directory)
    counts = {
        base_directory: count
        for base_directory in candidates.values()
        if (count := count_existing_files(base_directory))
    }
    best_directory = max(counts, key=counts.__getitem__, default=table_directory)
    for other_directory in counts.keys() - {best_directory}:
        for cell in selected_cells:
            first, second = (
                finder.find_file(best_directory, cell),
                finder.find_file(other_directory, cell),
            )
            if first and second and not _have_same_content(first, second):
                raise InputError(
                    f"The path '{cell}' in {table_path} is ambiguous: {first.absolute()} or "
                    f"{second.absolute()}. Move the table to the directory that its paths are "
                    "relative to, and run the command in that directory."
                )
    if best_directory not in (table_directory, Path()) or (
        best_directory != table_directory and not is_result
    ):
        logger.info("The paths in %s are relative to %s.", table_path, best_directory.absolute())
    return best_directory


def _have_same_content(first: Path, second: Path) -> bool:
    return os.path.samefile(first, second) or filecmp.cmp(first, second, shallow=False)  # noqa: PTH121
