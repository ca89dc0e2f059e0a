"""Read examples from a table of paths and labels, which may be a corrected result file."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from handful.data.labels import compute_spelling_key, unify_labels
from handful.data.tabular.corrections import (
    RESULT_COLUMNS,
    LabelledRow,
    is_blank,
    is_result_file,
    select_reviewed_rows,
    select_table_rows,
)
from handful.data.tabular.formats import format_cell, read_data_frame, read_table_file
from handful.data.tabular.parsing import SAVE_CSV_AS_UTF8, HeaderSpec, Table
from handful.data.tabular.paths import FileFinder, choose_base_directory
from handful.data.text import has_surrogates, normalize_name
from handful.utils.errors import InputError, format_indented_list, format_truncated_list

logger = logging.getLogger(__name__)

_REGION_COLUMN_SETS = (
    ("x", "y"),
    ("x1", "y1"),
    ("xmin", "ymin"),
    ("xcenter", "ycenter"),
    ("cx", "cy"),
    ("left", "top"),
    ("bbox",),
)
LABEL_TABLE_HEADER = HeaderSpec(
    required={
        "path": (
            *("file", "filename", "filepath", "fname", "image", "imagefile", "imagename"),
            *("imagepath", "img", "imgpath", "photo", "picture", "paths", "files", "filenames"),
            "images",
        ),
        "label": (
            *("class", "classname", "category", "labels", "labelname", "species", "tag"),
            "target",
        ),
    },
    optional=(*RESULT_COLUMNS, *(name for names in _REGION_COLUMN_SETS for name in names)),
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f]")
# Saving in a legacy code page turns each unencodable character into "?". Question marks that
# follow a complete word are punctuation.
_LOST_CHARACTERS = re.compile(r"(?<![^\W\d_])(?<!\?)\?\?|\?[^\W_]|\ufffd")


def read_label_table(
    path: Path, *, all_rows: bool, known_classes: Collection[str] = ()
) -> tuple[list[str], list[str], list[str]]:
    """Return the example paths, their labels, and the paths of the negative examples."""
    table = read_table_file(path, LABEL_TABLE_HEADER)
    rows = _select_rows(table, all_rows, known_classes)
    paths = _resolve_paths(path, table, rows)
    pairs = dict.fromkeys(zip(paths, (row.label for row in rows), strict=True))
    examples = [(image_path, label) for image_path, label in pairs if label is not None]
    negatives = [image_path for image_path, label in pairs if label is None]
    return [image_path for image_path, _ in examples], [label for _, label in examples], negatives


def read_label_frame(
    frame: Any, known_classes: Collection[str] = ()
) -> tuple[list[Any], list[Any], list[Any]]:
    """Return `read_label_table`'s result for a data frame. Images and labels keep their types."""
    table = read_data_frame(frame, LABEL_TABLE_HEADER)
    names = list(frame.columns)
    images = list(frame[names[table.column_indices["path"]]])
    label_by_text = {
        format_cell(label): label
        for label in frame[names[table.column_indices["label"]]]
        if not isinstance(label, str)
    }
    rows = _select_rows(table, False, known_classes)
    examples = [row for row in rows if row.label is not None]
    return (
        [images[row.line] for row in examples],
        [label_by_text.get(str(row.label), row.label) for row in examples],
        [images[row.line] for row in rows if row.label is None],
    )


def _select_rows(table: Table, all_rows: bool, known_classes: Collection[str]) -> list[LabelledRow]:
    """Return the rows that are examples or negative examples, with one spelling per class."""
    _check_no_regions(table)
    is_result = is_result_file(table)
    classes: list[str] = []
    if is_result:
        rows, classes = select_reviewed_rows(table, all_rows, known_classes)
    else:
        rows = select_table_rows(table, known_classes)
    _check_label_text(table, rows, {*classes, *known_classes})
    rows = _drop_unlabelled_rows(table, rows, classes)
    if is_result or len(rows) < len(table.records):
        reason = ": those that you corrected or checked" if is_result and not all_rows else ""
        logger.info(
            "Using %s of the %s rows of %s%s.",
            *(f"{len(rows):,}", f"{len(table.records):,}", table.source, reason),
        )
    spellings = [normalize_name(row.label) for row in rows if row.label is not None]
    labels = iter(unify_labels(spellings, classes))
    return [row if row.label is None else row._replace(label=next(labels)) for row in rows]


def _check_no_regions(table: Table) -> None:
    for names in _REGION_COLUMN_SETS:
        if all(name in table.column_indices for name in names) and any(
            not is_blank(record.cells[names[0]]) for record in table.records
        ):
            raise InputError(
                f"{table.source} has region coordinates ({', '.join(names)}), but handful "
                "classifies whole images. Crop each region to a separate file, or delete those "
                "columns if each label applies to the whole image."
            )


def _check_label_text(table: Table, rows: Sequence[LabelledRow], classes: set[str]) -> None:
    for line, _, label in rows:
        if label is None or label in classes:
            continue
        location = f"{table.source}, {table.row_noun} {line}"
        if has_surrogates(label):
            raise InputError(f"{location} is not UTF-8 text. {SAVE_CSV_AS_UTF8}")
        if _CONTROL_CHARACTERS.search(label):
            raise InputError(
                f"{location}: the label contains a line break or control character. "
                "Remove it, or close the label's quote."
            )
        if _LOST_CHARACTERS.search(label):
            raise InputError(
                f"{location}: the label '{label}' has lost characters, as happens when a file is "
                f"saved in an encoding other than UTF-8. Type it again. {SAVE_CSV_AS_UTF8}"
            )


def _drop_unlabelled_rows(
    table: Table, rows: list[LabelledRow], classes: list[str]
) -> list[LabelledRow]:
    placeholders = {
        label
        for label in {row.label for row in rows} - {*classes}
        if label is not None and (is_blank(label) or compute_spelling_key(label) in ("", "?"))
    }
    for label in sorted(placeholders):
        lines = [row.line for row in rows if row.label == label]
        cause = f"'{label}' is not a class" if label else "no label"
        noun = table.row_noun if len(lines) == 1 else f"{table.row_noun}s"
        logger.info("Skipped %s %s: %s.", noun, format_truncated_list(lines), cause)
    labelled_rows = [row for row in rows if row.label not in placeholders]
    if rows and not labelled_rows:
        raise InputError(
            f"No selected row of {table.source} has a class. Fill in its 'label' column."
        )
    return labelled_rows


def _resolve_paths(table_path: Path, table: Table, rows: list[LabelledRow]) -> list[str]:
    finder = FileFinder()
    is_result = is_result_file(table)
    cells = [record.cells["path"] for record in table.records]
    base_directory = choose_base_directory(
        table_path, [row.path for row in rows], cells, finder, is_result=is_result
    )
    paths, errors = [], []
    for line, cell, label in rows:
        location = f"{table.row_noun} {line}"
        if not cell:
            errors.append(f"{location}: the label '{label or 'unknown'}' has no path")
        elif image_path := finder.find_file(base_directory, cell):
            paths.append(str(image_path))
        elif has_surrogates(cell):
            raise InputError(
                f"{table_path}, {location} is not UTF-8 text, and there is no file "
                f"{base_directory / cell}. "
                f"{SAVE_CSV_AS_UTF8}"
            )
        else:
            errors.append(f"{location}: there is no file {base_directory / cell}")
    if errors and is_result:
        hint = "" if paths else "\nRun this in the directory where the result file was generated."
        raise InputError(f"Cannot use {table_path}:{format_indented_list(errors)}{hint}")
    if errors:
        raise InputError(
            f"Cannot use {table_path}, whose paths are relative to it:"
            f"{format_indented_list(errors)}"
        )
    return paths
