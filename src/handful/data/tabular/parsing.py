"""Parse delimited text as spreadsheets save it, and escape cells against formula injection."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from handful.data.text import Row, has_surrogates, read_text_file
from handful.utils.errors import InputError

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 20
SAVE_CSV_AS_UTF8 = "In a spreadsheet, save it as 'CSV UTF-8'."


_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
# A whole comma-separated line in one quoted cell of a semicolon-separated file.
_WRAPPED_LINE = re.compile(r'^(?:[^",;\n]*;)*"(?=[^"\n]*,)(?:[^"\n]|"")*"(?:;[^,\n]*)?$', re.M)


class Record(NamedTuple):
    """One row of a table: its line number, and its cells by column name."""

    line: int
    cells: dict[str, str]


class Table(NamedTuple):
    """Selected columns of a table. `source` and `row_noun` locate a record in messages."""

    source: Path | str
    column_indices: dict[str, int]
    records: list[Record]
    row_noun: str = "line"


class HeaderSpec(NamedTuple):
    """The columns to read. `required` maps each column's name to its alternative headings."""

    required: Mapping[str, Collection[str]]
    optional: Sequence[str] = ()

    def matches_header(self, cells: Iterable[str]) -> bool:
        """Return whether the row `cells` contains a heading for every required column."""
        headings = {normalize_heading(cell) for cell in cells}
        return all({name, *aliases} & headings for name, aliases in self.required.items())

    def find_columns(self, source: Path | str, cells: Sequence[str]) -> dict[str, int]:
        """Return the index of each column that the header row `cells` contains."""
        headings = [normalize_heading(cell) for cell in cells]
        column_indices = {}
        for name in (*self.required, *self.optional):
            key = normalize_heading(name)
            accepted = [key] if key in headings else self.required.get(name, ())
            indices = [index for index, heading in enumerate(headings) if heading in accepted]
            if len(indices) > 1:
                duplicates = " or ".join(dict.fromkeys(f"'{headings[i]}'" for i in indices))
                raise InputError(
                    f"{source} has more than one column named {duplicates}. "
                    f"Use the heading '{name}' for exactly one column."
                )
            if indices:
                column_indices[name] = indices[0]
        return column_indices

    def build_missing_error(self, path: Path) -> InputError:
        return InputError(
            f"{path} has no header row with the columns {' and '.join(self.required)}. "
            f"Add the row '{','.join(self.required)}' above its data."
        )


def escape_text_cell(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def escape_path_cell(path: str) -> str:
    """Prefix `./` to `path` if a spreadsheet would evaluate or trim it. It stays a valid path."""
    return f"./{path}" if _FORMULA.match(path) or path[:1].isspace() else path


def unescape_text_cell(cell: str) -> str:
    """Invert `escape_text_cell`, so that a corrected result file can be read as examples."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def encode_csv_rows(rows: Iterable[Sequence[object]], delimiter: str = ",") -> bytes:
    """Return `rows` as UTF-8 CSV, without a byte-order mark."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    # File names that are not valid UTF-8 keep their bytes.
    return text.getvalue().encode(errors="surrogateescape")


def parse_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Yield each non-blank row as the number of its first line and its trimmed cells."""
    lines = [*io.StringIO(text.removesuffix("\n") + "\n"), "\n"]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            # The lenient parser lets an unclosed quote absorb the following lines, of which there
            # is always at least the blank one appended above.
            if reader.line_num - start > 1:
                row_lines = lines[start : reader.line_num]
                list(csv.reader(row_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
            if any(trimmed := [cell.strip("\0").strip() for cell in cells]):
                yield start + 1, trimmed
            start = reader.line_num
    except csv.Error as error:
        cause = "a quote is not closed" if reader.line_num - start > 1 else error
        raise InputError(f"{path}, line {start + 1}: {cause}.") from error


def read_columns(path: Path, names: Sequence[str]) -> list[Row]:
    """Return the cells of the columns `names`. The delimiter and header row are detected."""
    table = read_records(path, HeaderSpec(dict.fromkeys(names, ())))
    return [(line, [cells[name] for name in names]) for line, cells in table.records]


def read_records(path: Path, header: HeaderSpec) -> Table:
    """Read delimited text. Non-UTF-8 bytes, which file names can contain, become surrogates."""
    text = read_text_file(path, SAVE_CSV_AS_UTF8, errors="surrogateescape")
    syntax_errors = []
    for delimiter in DELIMITERS:
        try:
            rows = itertools.islice(parse_rows(text, delimiter, path), MAX_TITLE_ROWS)
            has_header = any(header.matches_header(cells) for _, cells in rows)
        except InputError as error:
            syntax_errors.append(error)
            continue
        if has_header:
            unwrapped = _unwrap_lines(text) if delimiter == "," else text
            if table := find_table(path, parse_rows(unwrapped, delimiter, path), header):
                return table
    if has_surrogates(text) or "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. {SAVE_CSV_AS_UTF8}")
    if len(syntax_errors) == len(DELIMITERS):
        raise syntax_errors[0]
    raise header.build_missing_error(path)


def _unwrap_lines(text: str) -> str:
    """Restore a comma-separated file that Excel opened and saved in a semicolon locale.

    Excel shows each line as a single cell, and saves that cell in quotes.
    """
    if not _WRAPPED_LINE.search(text):
        return text
    lines = []
    for line in text.split("\n"):
        if _WRAPPED_LINE.match(line):
            line = ";".join(next(csv.reader([line], delimiter=";")))
        # A value typed in the next spreadsheet column belongs to the empty last field.
        lines.append(re.sub(r",;+(?=[^,;]*$)", ",", line.rstrip(";")))
    return "\n".join(lines)


def normalize_heading(cell: str) -> str:
    """Return a comparison key, so that `File Name`, `file_name` and `filename` are equal."""
    return re.sub(r"[\s_\-\ufeff\"]", "", cell).lower()


def find_table(
    source: Path | str, rows: Iterable[Row], header: HeaderSpec, row_noun: str = "line"
) -> Table | None:
    """Return the records below the first row that matches `header`, or None if none does."""
    rows = iter(rows)
    first_rows = itertools.islice(rows, MAX_TITLE_ROWS)
    headings = next((cells for _, cells in first_rows if header.matches_header(cells)), None)
    if headings is None:
        return None
    columns = header.find_columns(source, headings)
    keys = [normalize_heading(heading) for heading in headings]
    records = []
    for line, cells in rows:
        if any(cells[len(headings) :]):
            raise InputError(
                f"{source}, {row_noun} {line}: more cells than the header has. "
                "Put quotes around a value that contains the delimiter."
            )
        padded = cells + [""] * len(headings)
        # Concatenated files repeat their header.
        if not all(normalize_heading(padded[index]) == keys[index] for index in columns.values()):
            records.append(Record(line, {name: padded[index] for name, index in columns.items()}))
    return Table(source, columns, records, row_noun)
