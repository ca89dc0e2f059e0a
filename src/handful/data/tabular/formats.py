"""Read text cells from CSV, spreadsheet, JSON and Parquet files, and from data frames."""

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from handful.data.tabular.parsing import (
    HeaderSpec,
    Table,
    find_table,
    read_records,
)
from handful.data.text import Row, check_table_size, read_text_file
from handful.utils.errors import InputError
from handful.utils.extras import require_extra

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{]")

_FORMAT_BY_SUFFIX = {
    ".tsv": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}


def read_table_file(path: Path, header: HeaderSpec) -> Table:
    """Read the columns of `header` from a file in the format that its suffix names."""
    table_format = get_table_format(path)
    signature = _read_signature(path)
    # The signature is checked because 0.5.0 wrote CSV whatever the output's suffix.
    if path.suffix.lower() in SPREADSHEET_SUFFIXES and signature.startswith((b"PK", b"\xd0\xcf")):
        return _read_workbook(path, header)
    if table_format in ("json", "jsonl") and _JSON_START.match(signature):
        return _read_objects(path, _load_json(path, table_format), header)
    if table_format == "parquet" and signature.startswith(b"PAR1"):
        return _read_objects(path, _load_parquet(path), header)
    return read_records(path, header)


def read_data_frame(frame: Any, header: HeaderSpec) -> Table:
    """Read the columns of `header` from a data frame. A record's `line` is its row position."""
    names = list(frame.columns)
    header_row = [str(name) for name in names]
    header.find_columns("The data frame", header_row)  # Rejects duplicate column names.
    value_rows = zip(*(frame[name] for name in names), strict=True)
    rows = [(-1, header_row), *_format_rows(value_rows, first_number=0)]
    if table := find_table("The data frame", rows, header, "row"):
        return table
    raise InputError(
        f"The data frame needs the columns {' and '.join(header.required)}, and has "
        f"{', '.join(header_row)}."
    )


def format_cell(value: Any) -> str:
    """Return the text that a CSV file would hold for `value`."""
    match value:
        case None:
            return ""
        case str():
            return value.strip("\0").strip()
        case float() if value.is_integer():  # Spreadsheets store every number as a float.
            return str(int(value))
        case datetime.datetime() if value == value and value.time() == datetime.time():
            return value.date().isoformat()
        case bytes() | bytearray():
            return "<bytes>"
    if getattr(value, "ndim", 0) > 1:
        return "<array>"
    if isinstance(value, list) or getattr(value, "ndim", 0) == 1:
        return json.dumps([str(item) for item in value], ensure_ascii=False)
    return str(value)


def _format_rows(value_rows: Iterable[Iterable[Any]], first_number: int) -> Iterator[Row]:
    for number, values in enumerate(value_rows, first_number):
        if any(cells := [format_cell(value) for value in values]):
            yield number, cells


def _read_signature(path: Path) -> bytes:
    if not path.is_file():  # A pipe can be read only once.
        return b""
    try:
        check_table_size(path)
        with path.open("rb") as stream:
            return stream.read(256)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_workbook(path: Path, header: HeaderSpec) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook  # Slow to import.

    tables = {}
    try:
        with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            for name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                value_rows = sheet.to_python(skip_empty_area=False)
                if table := find_table(path, _format_rows(value_rows, 1), header, "row"):
                    tables[name] = table
    except CalamineError as error:
        raise InputError(f"{path} is damaged or password-protected: {error}.") from error
    if len(tables) > 1:
        raise InputError(
            f"{path} has a table on more than one sheet: {', '.join(tables)}. "
            "Save the required sheet as a separate file."
        )
    if not tables:
        raise header.build_missing_error(path)
    return next(iter(tables.values()))


def _load_json(path: Path, table_format: str) -> Any:
    text = read_text_file(path, "Save it with the encoding UTF-8.")
    try:
        if table_format == "json":
            return json.loads(text)
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def _load_parquet(path: Path) -> Any:
    require_extra("ray", "Reading Parquet")
    import pyarrow as pa  # An optional dependency.
    from pyarrow import parquet

    try:
        with path.open("rb") as stream:
            return parquet.ParquetFile(stream).read().to_pylist()
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a valid Parquet file: {error}") from error


def _read_objects(path: Path, objects: Any, header: HeaderSpec) -> Table:
    if isinstance(objects, list) and all(isinstance(item, Mapping) for item in objects):
        keys = list(dict.fromkeys(key for item in objects for key in item))
        value_rows = ([item.get(key) for key in keys] for item in objects)
        if table := find_table(path, [(0, keys), *_format_rows(value_rows, 1)], header, "record"):
            return table
    raise InputError(f"{path} must hold records with the keys {' and '.join(header.required)}.")


def get_table_format(path: Path) -> str:
    """Return the format that the suffix of `path` selects; "csv" by default."""
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower(), "csv")
