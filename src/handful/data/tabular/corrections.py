"""Select the rows of a result file that the user corrected or checked."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from handful.data.labels import compute_spelling_key, is_negative_label, unify_labels
from handful.data.tabular.outcomes import (
    PASS,
    REJECT,
    Outcome,
    compute_verdict,
    is_edited,
    resolve_label,
)
from handful.data.tabular.parsing import Record, Table, unescape_text_cell
from handful.data.tabular.spreadsheet_values import (
    is_known_conversion,
    is_possible_conversion,
    parse_boolean,
    parse_number,
)
from handful.utils.errors import InputError, format_indented_list, format_truncated_list

logger = logging.getLogger(__name__)

RESULT_COLUMNS = (
    *("confidence", "unknown", "novelty", "candidates", "verdict", "model_outcome", "good_class"),
    "checked",
)
_MAX_LISTED_ERRORS = 10
_VERDICTS = {
    **dict.fromkeys(("pass", "passed", "accept", "accepted", "ok", "good"), PASS),
    **dict.fromkeys(("reject", "rejected", "fail", "failed", "defect", "defective"), REJECT),
}

_CROSSES = "x\N{MULTIPLICATION SIGN}\N{FULLWIDTH LATIN SMALL LETTER X}\N{CYRILLIC SMALL LETTER HA}"
_TRUE_MARKS = frozenset(
    {*_CROSSES, *"vy✓✔☑☒✅👍√○是", "yes", "ok", "checked", "done", "ja", "oui", "sí"}
)
_FALSE_MARKS = frozenset({"", *"n-☐否", "no", "unchecked", "nein", "non", "nan", "<na>"})
_MISSING_LABELS = frozenset({"", "nan", "NaN", "<NA>", "#N/A"})


class LabelledRow(NamedTuple):
    """A selected row of a table. `label` is None for a negative example."""

    line: int
    path: str
    label: str | None


def is_blank(label: str) -> bool:
    """Return whether `label` is empty, or a missing-value marker of pandas or a spreadsheet."""
    return label in _MISSING_LABELS


def is_result_file(table: Table) -> bool:
    """Return whether `table` has a column that handful wrote, judged by heading and content."""
    content_checks: dict[str, Callable[[str], bool]] = {
        "candidates": lambda cell: cell.startswith("["),
        "confidence": lambda cell: parse_number(cell) is not None and not cell.isdigit(),
        "novelty": lambda cell: parse_number(cell) is not None,
        "unknown": lambda cell: parse_boolean(cell) is not None,
        "model_outcome": lambda cell: cell in ("known", "unknown"),
    }
    return "checked" in table.column_indices or any(
        matches_content(record.cells[column])
        for column, matches_content in content_checks.items()
        if column in table.column_indices
        for record in table.records
    )


def select_table_rows(table: Table, known_classes: Collection[str]) -> list[LabelledRow]:
    """Return every row of a table that is not a result file."""
    labels = [unescape_text_cell(record.cells["label"]) for record in table.records]
    good_class = _find_good_class(table, labels)
    rows = []
    for record, label in zip(table.records, labels, strict=True):
        is_reject = _VERDICTS.get(compute_spelling_key(record.cells.get("verdict", ""))) == REJECT
        is_negative = is_negative_label(label, known_classes) or (is_reject and label == good_class)
        rows.append(LabelledRow(record.line, record.cells["path"], None if is_negative else label))
    return rows


def select_reviewed_rows(
    table: Table, all_rows: bool, known_classes: Collection[str]
) -> tuple[list[LabelledRow], list[str]]:
    """Return the corrected or checked rows, and the model's classes that the file mentions.

    With `all_rows`, every row counts as checked.
    """
    candidates = [_parse_candidates(record) for record in table.records]
    classes = list(dict.fromkeys(name for names in candidates for name in names or ()))
    cells = [unescape_text_cell(record.cells["label"]) for record in table.records]
    predicted_labels = [names[0] if names else None for names in candidates]
    has_predictions = any(candidates)
    unconverted_classes = {
        cell
        for cell, predicted_label in zip(cells, predicted_labels, strict=True)
        if cell == predicted_label
    }
    good_class = _find_good_class(table, predicted_labels if has_predictions else cells)
    if good_class is not None:
        spellings = [name for name in classes if is_known_conversion(name, good_class)]
        if good_class not in classes and len(spellings) == 1:
            good_class = spellings[0]
        classes = list(dict.fromkeys([*classes, good_class]))
    restore_label = _build_label_restorer(classes, unconverted_classes)
    all_classes = [*classes, *known_classes]

    rows, errors = [], []
    for record, names, cell in zip(table.records, candidates, cells, strict=True):
        predicted_label = names[0] if names else None
        try:
            label = restore_label(cell, predicted_label)
            is_added = has_predictions and names == []
            # Without the prediction, an edit of the label cannot be detected.
            original_label = label if predicted_label is None else predicted_label
            if is_added:
                original_label = ""
            original, current = _read_outcomes(record, original_label, label, good_class)
            if is_negative_label(label, all_classes):
                current = current._replace(label=None)
            elif is_blank(label) and label not in classes:
                current = current._replace(label="")
            if (
                is_added
                or is_edited(original, current)
                or all_rows
                or _is_marked(record, "checked")
            ):
                label_or_none = resolve_label(original, current, good_class)
                rows.append(LabelledRow(record.line, record.cells["path"], label_or_none))
            elif names is None and has_predictions and record.cells["path"]:
                raise InputError(
                    "its candidates are missing or invalid, so a correction cannot be "
                    "distinguished from a prediction; if the label is correct, "
                    "put an x under 'checked'"
                )
        except InputError as error:
            errors.append(f"{table.row_noun} {record.line}: {error}")
    if len(errors) > _MAX_LISTED_ERRORS:
        errors[_MAX_LISTED_ERRORS:] = [f"and {len(errors) - _MAX_LISTED_ERRORS:,} more"]
    if errors:
        raise InputError(f"Cannot use the results in {table.source}:{format_indented_list(errors)}")
    if table.records and not all_rows:
        _check_selection(table, bool(rows), has_predictions)
    return rows, classes


def _find_good_class(table: Table, labels: Sequence[str | None]) -> str | None:
    """Read the `good_class` column, or else infer the class from the rows that pass."""
    cells = Counter(
        unescape_text_cell(record.cells.get("good_class", "")) for record in table.records
    )
    # Of the spellings of one name, the most frequent one is kept.
    spellings = {compute_spelling_key(cell): cell for cell, _ in reversed(cells.most_common())}
    names = {name for name in spellings.values() if not is_blank(name)}
    if len(names) > 1:
        raise InputError(
            f"{table.source} has more than one value under 'good_class': "
            f"{format_truncated_list(sorted(names))}. Use the results of one model at a time."
        )
    if not names and "verdict" in table.column_indices:
        names = {
            label
            for record, label in zip(table.records, labels, strict=True)
            if label and record.cells["verdict"].lower() == PASS
        }
    return names.pop() if len(names) == 1 else None


def _read_outcomes(
    record: Record, original_label: str, label: str, good_class: str | None
) -> tuple[Outcome, Outcome]:
    """Return the outcome that the model wrote, and the one that the row's cells state now."""
    verdict = _parse_verdict(record)
    recorded = {"known": False, "unknown": True}.get(record.cells.get("model_outcome", "").lower())
    if "unknown" in record.cells:
        unknown = _is_marked(record, "unknown")
    elif recorded is not None:
        unknown = recorded
    else:
        unknown = verdict == REJECT and good_class in (None, original_label)
    if not original_label:  # The user added this row.
        return Outcome("", False, None), Outcome(label, unknown, verdict)
    was_unknown = unknown if recorded is None else recorded
    original_verdict = compute_verdict(original_label, was_unknown, good_class)
    if original_verdict is None and verdict is not None:
        original_verdict = REJECT if was_unknown else verdict
    if recorded is None and verdict not in (None, original_verdict) and label == original_label:
        raise InputError(
            f"verdict '{verdict}' contradicts label '{label}' with unknown "
            f"'{str(unknown).lower()}', and without 'model_outcome' the edited cell cannot be "
            "identified; make them agree, and put an x under 'checked'"
        )
    return Outcome(original_label, was_unknown, original_verdict), Outcome(label, unknown, verdict)


def _parse_verdict(record: Record) -> str | None:
    cell = record.cells.get("verdict", "")
    if is_blank(cell):
        return None
    if verdict := _VERDICTS.get(compute_spelling_key(cell)):
        return verdict
    raise InputError(f"'{cell}' under 'verdict' is neither pass nor reject")


def _check_selection(table: Table, has_rows: bool, has_predictions: bool) -> None:
    no_candidates_message = (
        f"{table.source} has no 'candidates' column to distinguish corrections from predictions"
    )
    if has_rows and not has_predictions:
        logger.warning("%s. Only the rows marked under 'checked' are used.", no_candidates_message)
    elif not has_rows:
        is_file = isinstance(table.source, Path)
        cause = (
            f"No row of {table.source} was corrected or checked"
            if has_predictions
            else no_candidates_message
        )
        raise InputError(
            f"{cause}, and a model must not be fitted on its own predictions. "
            + ("Correct the wrong labels, or put" if has_predictions else "Put")
            + " an x in a column named 'checked' for the correct ones."
            + (" If you have checked every row, pass `all_rows=True`." if is_file else "")
        )


def _parse_candidates(record: Record) -> list[str] | None:
    """Return the row's candidates, prediction first; None if the cell is invalid."""
    if all(
        is_blank(record.cells.get(name, "")) for name in ("candidates", "confidence", "novelty")
    ):
        return []  # A row that the user added.
    try:
        names = json.loads(record.cells.get("candidates", ""))
    except (ValueError, RecursionError):
        return None
    return [str(name) for name in names] if names and isinstance(names, list) else None


def _is_marked(record: Record, column: str) -> bool:
    cell = record.cells.get(column, "")
    mark = cell.lower().strip(".!\N{VARIATION SELECTOR-16}")
    if mark in _TRUE_MARKS or parse_boolean(mark) or parse_number(mark) == 1:
        return True
    if mark in _FALSE_MARKS or parse_boolean(mark) is False or parse_number(mark) == 0:
        return False
    raise InputError(f"'{cell}' under '{column}' is not a boolean; write x, or leave it empty")


def _build_label_restorer(
    classes: list[str], unconverted_classes: set[str]
) -> Callable[[str, str | None], str]:
    """Return a function that undoes a spreadsheet's conversion of a label cell.

    The function maps the cell and the row's predicted label to a class. `unconverted_classes` are
    those with a prediction that is unchanged in the file, which shows that they were not converted.
    """
    keys = {compute_spelling_key(name) for name in classes}

    @cache
    def find_original_labels(cell: str) -> list[str]:
        return [name for name in classes if name != cell and is_known_conversion(name, cell)]

    @cache
    def restore_label(cell: str, predicted_label: str | None) -> str:
        if predicted_label is not None and cell == predicted_label.strip():
            return predicted_label
        original_labels = find_original_labels(cell)
        if cell in classes and (
            predicted_label in unconverted_classes or predicted_label not in original_labels
        ):
            return cell
        if cell in classes:
            original_labels = [*original_labels, cell]
        if len(original_labels) == 1:
            return original_labels[0]
        if original_labels or (
            predicted_label
            and predicted_label not in unconverted_classes
            and is_possible_conversion(predicted_label, cell)
        ):
            sources = [repr(name) for name in original_labels or [str(predicted_label)]]
            raise InputError(
                f"a spreadsheet may have produced '{cell}' by converting "
                f"{format_truncated_list(sources)}; open the original with the label column as text"
            )
        return unify_labels([cell], classes)[0] if compute_spelling_key(cell) in keys else cell

    return restore_label
