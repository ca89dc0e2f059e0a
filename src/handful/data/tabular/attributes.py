"""Read a class attribute table: one row per class, with its name and numeric attributes."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from handful.data.tabular.parsing import (
    DELIMITERS,
    MAX_TITLE_ROWS,
    SAVE_CSV_AS_UTF8,
    normalize_heading,
    parse_rows,
    unescape_text_cell,
)
from handful.data.tabular.spreadsheet_values import parse_boolean
from handful.data.text import Row, normalize_name, normalize_width, read_text_file, read_token_rows
from handful.utils.errors import InputError, find_closest_name, format_truncated_list

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)\s(?=\d{3}(?!\d))")
_GROUPED_THOUSANDS = re.compile(r"[+\-\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")

_NAME_HEADINGS = ("class", "classname", "label", "name", "category", "species")
_NOTE_HEADING = re.compile(r".*(note|comment|remark|description)s?|source|reference|url|link")
_COUNTER_HEADINGS = ("", "#", "id", "no", "no.", "nr", "row", "index", "unnamed:0")
_NUMERAL = re.compile(r"\W*\d")


@dataclass(frozen=True)
class AttributeTable:
    """Attribute `values` [classes, attributes]. `columns` is empty if the file has no header."""

    source: Path
    classes: tuple[str, ...]
    columns: tuple[str, ...]
    values: NDArray[np.float32]

    def get_row_indices(self, names: Iterable[str]) -> list[int]:
        """Return the row index of each class in `names`. Raise InputError if any has no row."""
        rows = {name: row for row, name in enumerate(self.classes)}
        normalized_names = [normalize_name(name) for name in names]
        if missing := list(dict.fromkeys(name for name in normalized_names if name not in rows)):
            nearest = find_closest_name(missing[0], self.classes)
            hint = f" The closest match for the first is '{nearest}'." if nearest else ""
            if all(name.isdigit() for name in self.classes) and not missing[0].isdigit():
                hint = " It has no column of class names, only numbers. Add one."
            raise InputError(
                f"{self.source} has no row for: {format_truncated_list(missing)}.{hint}"
            )
        return [rows[name] for name in normalized_names]


def read_attributes(path: Path) -> AttributeTable:
    """Read an attribute table from delimited text, detecting its delimiter, header and columns."""
    text = read_text_file(path, SAVE_CSV_AS_UTF8)
    # In a tie the comma has the lowest priority, since it may be a decimal comma.
    delimiter = max(reversed(DELIMITERS), key=lambda candidate: _score_delimiter(text, candidate))
    rows = _drop_empty_columns(list(parse_rows(text, delimiter, path)))
    while rows and not any(rows[0][1][1:]):  # Skip title rows.
        rows = rows[1:]
    header: list[str] = []
    if rows and _is_header(rows[0], delimiter):
        header = rows[0][1]
        rows = [row for row in rows if row[1] != header]
    if len(rows) + bool(header) < 2:
        raise InputError(f"{path} must have a row per class: its name, and then numbers.")

    name_column, columns = _choose_columns(path, header, [cells for _, cells in rows])
    names = [_parse_class_name(path, line, cells[name_column]) for line, cells in rows]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} has more than one row for: {format_truncated_list(duplicates)}.")
    has_ambiguous_points = _may_use_point_as_thousands_separator(
        [cells[column] for _, cells in rows for column in columns], delimiter
    )
    values = [
        [
            _read_attribute_value(path, row, index, delimiter, has_ambiguous_points)
            for index in columns
        ]
        for row in rows
    ]
    headings = tuple(header[column] for column in columns) if header else ()
    return AttributeTable(path, tuple(names), headings, np.array(values, np.float32))


def _score_delimiter(text: str, delimiter: str) -> int:
    """Count the numeric cells in the first lines. Quoting errors are reported by the full parse."""
    lines = [line for line in text.split("\n") if line.strip(f"{DELIMITERS} ")][:MAX_TITLE_ROWS]
    cells = ([cell.strip('" \t\0') for cell in line.split(delimiter)] for line in lines)
    return _count_numbers(list(enumerate(cells)), delimiter)


def _drop_empty_columns(rows: list[Row]) -> list[Row]:
    """Pad the rows to equal length, and drop the columns whose cells are all empty."""
    indices = sorted({column for _, cells in rows for column, cell in enumerate(cells) if cell})
    return [
        (line, [cells[index] if index < len(cells) else "" for index in indices])
        for line, cells in rows
    ]


def _is_header(row: Row, delimiter: str) -> bool:
    first, *rest = row[1]
    is_numbered = rest in ([str(n + start) for n in range(len(rest))] for start in (0, 1))
    return not first or (is_numbered and len(rest) > 2) or _count_numbers([row], delimiter) == 0


def _count_numbers(rows: list[Row], delimiter: str) -> int:
    cells = [cell for _, row in rows[:20] if len(row) > 1 for cell in row]
    return sum(_parse_attribute_cell(cell, delimiter) is not None for cell in cells)


def _parse_attribute_cell(cell: str, delimiter: str) -> float | None:
    cell = _THOUSANDS_SPACE.sub("", cell.lower().replace("\N{MINUS SIGN}", "-"))
    if delimiter != ",":
        cell = cell.replace(",", ".")
    return float(cell) if _NUMBER.fullmatch(cell) else _parse_binary_attribute(cell)


def _may_use_point_as_thousands_separator(cells: list[str], delimiter: str) -> bool:
    """Return whether 1.250 may mean 1250: the table has decimal commas, or implies them by `;`."""
    unambiguous_text = "".join(cell for cell in cells if not _GROUPED_THOUSANDS.fullmatch(cell))
    return "," in unambiguous_text or (delimiter == ";" and "." not in unambiguous_text)


def _parse_class_name(path: Path, line: int, cell: str) -> str:
    if not cell:
        raise InputError(f"{path}, line {line}: the class has no name.")
    if cell.lower() in ("total", "totals", "grand total"):
        raise InputError(f"{path}, line {line}: '{cell}' would be a class. Remove or rename it.")
    return normalize_name(unescape_text_cell(cell))


def _read_attribute_value(
    path: Path, row: Row, column: int, delimiter: str, has_ambiguous_points: bool
) -> float:
    line, cells = row
    cell = normalize_width(cells[column])
    message = f"{path}, line {line}, column {column + 1}: cannot read '{cell}'"
    number = _parse_attribute_cell(cell, delimiter)
    if _GROUPED_THOUSANDS.fullmatch(cell) and ("," in cell or has_ambiguous_points):
        integer_text = re.sub("[.,]", "", cell)
        raise InputError(
            f"{message}, which is ambiguous. Write {integer_text} if that is meant, "
            f"or else {cell.replace(',', '.')}0."
        )
    if number is None or abs(number) > 1e15:
        raise InputError(
            f"{message}. Write a plain number such as 1250.5, or yes or no. "
            "A column with the heading 'notes' is ignored."
        )
    return number


def read_predicate_matrix(path: Path) -> AttributeTable:
    """Read the Animals with Attributes matrix, whose rows follow the adjacent `classes.txt`."""
    names = tuple(words[-1] for _, words in read_token_rows(path.with_name("classes.txt")))
    rows = [words for _, words in read_token_rows(path)]
    try:
        values = np.array(rows, np.float32)
    except ValueError as error:
        raise InputError(f"{path} is damaged: it is not a table of numbers.") from error
    if len(values) != len(names):
        raise InputError(f"{path} has {len(values)} rows for {len(names)} classes.")
    return AttributeTable(path, names, (), values)


class _Column(NamedTuple):
    column_index: int
    heading: str | None
    cells: list[str]

    @property
    def numeric_count(self) -> int:
        """The number of cells intended as numbers, including unparsable ones such as `14 cm`."""
        return sum(
            bool(_NUMERAL.match(cell)) or _parse_binary_attribute(cell) is not None
            for cell in self.cells
        )

    @property
    def has_notes_heading(self) -> bool:
        return bool(_NOTE_HEADING.fullmatch(self.heading or ""))

    @property
    def is_notes(self) -> bool:
        if self.has_notes_heading:
            return not all(re.fullmatch(r"[\d.,+-]+|yes|no", cell.lower()) for cell in self.cells)
        return self.numeric_count == 0 and any(" " in cell for cell in self.cells)

    @property
    def is_row_counter(self) -> bool:
        if self.heading is not None:
            return self.heading in _COUNTER_HEADINGS and all(map(str.isdigit, self.cells))
        return len(self.cells) > 2 and any(
            self.cells == [str(start + row) for row in range(len(self.cells))] for start in (0, 1)
        )


def _parse_binary_attribute(cell: str) -> float | None:
    value = {"yes": True, "no": False}.get(cell.lower(), parse_boolean(cell))
    return None if value is None else float(value)


def _choose_columns(
    path: Path, header: Sequence[str], rows: Sequence[Sequence[str]]
) -> tuple[int, list[int]]:
    """Return the name column's index and the attribute columns' indices. `header` may be empty."""
    columns = [
        _Column(
            column_index, normalize_heading(header[column_index]) if header else None, list(cells)
        )
        for column_index, cells in enumerate(zip(*rows, strict=True))
    ]
    name_column = _find_name_column(path, columns)
    other_columns = [column for column in columns if column is not name_column]
    ignored_columns = [
        column
        for column in other_columns
        if column.is_notes
        or (column.column_index < name_column.column_index and column.is_row_counter)
    ]
    if ignored_columns:
        headings = header or [""] * len(columns)
        titles = [
            headings[column.column_index] or f"column {column.column_index + 1}"
            for column in ignored_columns
        ]
        logger.info("Ignored non-attribute columns in %s: %s.", path, format_truncated_list(titles))
    if len(ignored_columns) == len(other_columns):
        raise InputError(f"{path} has no numeric column besides the class names.")
    return name_column.column_index, [
        column.column_index for column in other_columns if column not in ignored_columns
    ]


def _find_name_column(path: Path, columns: list[_Column]) -> _Column:
    first = columns[0]
    text_columns = [
        column
        for column in columns
        if not column.has_notes_heading and 2 * column.numeric_count < sum(map(bool, column.cells))
    ]
    for heading in _NAME_HEADINGS:
        for column in columns:
            if column.heading == heading and (column is first or column in text_columns):
                return column
    # Class names may be integers or start with a digit, but may not be decimal numbers.
    has_decimals = any(re.fullmatch(r"\W?\d*[.,]\d+", cell) for cell in first.cells)
    is_numeric = all(re.fullmatch(r"[\W\d]+|yes|no", cell.lower()) for cell in first.cells)
    if first in text_columns or not (
        is_numeric or first.has_notes_heading or first.numeric_count == 0
    ):
        return first
    if complete_columns := [column for column in text_columns if all(column.cells)]:
        return complete_columns[0]
    if has_decimals or first.has_notes_heading or len(set(first.cells)) < len(first.cells):
        raise InputError(
            f"{path} has no column of class names: the first contains "
            f"{format_truncated_list(first.cells, 3)}. Add one with the heading 'class'."
        )
    return first
