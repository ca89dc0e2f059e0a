"""Streaming output of typed columns as CSV, TSV, JSON, JSON Lines or Parquet."""

import codecs
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from handful.data.tabular.formats import get_table_format
from handful.data.tabular.parsing import encode_csv_rows, escape_path_cell, escape_text_cell
from handful.data.text import escape_surrogates
from handful.outputs.protected_output import open_protected_output
from handful.utils.errors import require
from handful.utils.extras import require_extra
from handful.utils.storage import check_writable

type ColumnType = Literal["path", "text", "label", "labels", "float", "bool", "mark"]


class Column(NamedTuple):
    """The values of one column in a batch. `type` selects their encoding in each format."""

    name: str
    type: ColumnType
    values: Sequence[Any]


# Consecutive rows of a table. All batches of one table have the same column names and types.
type ColumnBatch = Sequence[Column]

_UNSUPPORTED_SUFFIXES = (
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers", ".doc", ".docx", ".pdf", ".md"),
    *(".html", ".htm", ".xml", ".yaml", ".yml", ".toml", ".geojson", ".db", ".sqlite", ".sqlite3"),
    *(".arrow", ".feather", ".orc", ".avro", ".h5", ".hdf5", ".npy", ".npz", ".pkl", ".pickle"),
    *(".mat", ".onnx", ".safetensors", ".zip", ".7z", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst"),
)
_ROWS_PER_PARQUET_GROUP = 32_768

_CELL_FORMATTERS: dict[ColumnType, Callable[[Any], str]] = {
    "path": lambda path: escape_path_cell(str(path)),
    "text": escape_text_cell,
    "label": lambda label: escape_text_cell(str(label)),
    "labels": lambda labels: json.dumps([str(label) for label in labels], ensure_ascii=False),
    "float": "{:.6f}".format,
    "bool": lambda value: "true" if value else "false",
    "mark": lambda value: "x" if value else "",
}


def check_table_output(path: Path) -> None:
    """Raise if `write_table` would fail on `path`. Call it before any long computation."""
    require(
        path.suffix.lower() not in _UNSUPPORTED_SUFFIXES,
        f"Cannot write {path}: {path.suffix} is not an output format. "
        "Use .csv (which spreadsheets open), .tsv, .json, .jsonl or .parquet.",
    )
    if get_table_format(path) == "parquet":
        require_extra("ray", "Writing Parquet")
    check_writable(path)


def write_table(path: Path, batches: Iterable[ColumnBatch], classes: Sequence[Any] = ()) -> None:
    """Write one or more `batches` to `path` atomically, backing up an edited file there.

    `classes` determines the Parquet type of label columns; string by default.
    """
    check_table_output(path)
    table_format = get_table_format(path)
    with open_protected_output(path) as stream:
        if table_format == "parquet":
            _write_parquet(batches, stream, classes)
        elif table_format == "json":
            stream.write(b"[")
            for index, line in enumerate(_encode_json_rows(batches)):
                stream.write((b",\n" if index else b"\n") + line)
            stream.write(b"\n]\n")
        elif table_format == "jsonl":
            stream.writelines(line + b"\n" for line in _encode_json_rows(batches))
        else:
            # Without a byte-order mark, Excel reads and saves the file in a legacy code page.
            stream.write(codecs.BOM_UTF8)
            stream.writelines(encode_csv(batches, "\t" if table_format == "tsv" else ","))


def encode_csv(batches: Iterable[ColumnBatch], delimiter: str = ",") -> Iterator[bytes]:
    """Yield the header and then each batch's rows, without a byte-order mark."""
    for index, batch in enumerate(batches):
        if index == 0:
            yield encode_csv_rows([[escape_text_cell(column.name) for column in batch]], delimiter)
        yield encode_csv_rows(zip(*map(_format_cells, batch), strict=True), delimiter)


def _format_cells(column: Column) -> list[str]:
    format_cell = _CELL_FORMATTERS[column.type]
    return ["" if value is None else format_cell(value) for value in column.values]


def _encode_json_rows(batches: Iterable[ColumnBatch]) -> Iterator[bytes]:
    for batch in batches:
        names = [column.name for column in batch]
        for row in zip(*map(_get_json_values, batch), strict=True):
            text = json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False, default=str)
            # The surrogates of a non-UTF-8 file name become JSON's own \udcXX escapes.
            yield text.encode(errors="backslashreplace")


def _get_json_values(column: Column) -> Sequence[Any]:
    if column.type != "float":
        return column.values
    return [
        round(float(value), 6) if value is not None and math.isfinite(value) else None
        for value in column.values
    ]


def _write_parquet(
    batches: Iterable[ColumnBatch], stream: BinaryIO, classes: Sequence[Any]
) -> None:
    import pyarrow as pa  # An optional dependency.
    from pyarrow import parquet

    label_type = pa.array(_escape_strings(list(classes))).type if classes else pa.string()
    arrow_types = {
        "path": pa.string(),
        "text": pa.string(),
        "label": label_type,
        "labels": pa.list_(label_type),
        "float": pa.float64(),
        "bool": pa.bool_(),
        "mark": pa.bool_(),
    }

    def build_table(batch: ColumnBatch) -> Any:
        arrays = [pa.array(_escape_strings(list(c.values)), arrow_types[c.type]) for c in batch]
        return pa.table(arrays, names=[escape_surrogates(column.name) for column in batch])

    tables = map(build_table, batches)
    row_group = [next(tables)]
    with parquet.ParquetWriter(stream, row_group[0].schema) as writer:
        for table in tables:
            if sum(map(len, row_group)) >= _ROWS_PER_PARQUET_GROUP:
                writer.write_table(pa.concat_tables(row_group))
                row_group = []
            row_group.append(table)
        writer.write_table(pa.concat_tables(row_group))


def _escape_strings(value: Any) -> Any:
    if isinstance(value, list):
        return [_escape_strings(item) for item in value]
    return escape_surrogates(value) if isinstance(value, str) else value
