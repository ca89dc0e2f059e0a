"""Streams predictions to a terminal, a pipe or a result file."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from handful.cli import display
from handful.core.predictions import Prediction
from handful.outputs.results import ResultBatch, build_result_columns, write_results
from handful.outputs.table_writer import encode_csv
from handful.utils.errors import format_truncated_list

LABEL_COLUMNS = ("path", "label", "confidence", "unknown", "other candidates")
_VERDICT_COLUMNS = ("path", "verdict", "label", "confidence", "novelty")


def write_predictions(
    batches: Iterable[ResultBatch], output: Path | None, classes: list[Any], good_class: Any
) -> None:
    """Write non-empty `batches`. A file is replaced only if they end without an error."""
    if output:
        write_results(output, batches, classes, good_class)
    elif display.is_terminal():
        for batch in batches:
            _print_batch(batch, has_verdict=good_class is not None)
    else:
        columns = (build_result_columns(batch, classes, good_class) for batch in batches)
        for content in encode_csv(columns):
            display.print_bytes(content)


def _print_batch(batch: ResultBatch, *, has_verdict: bool) -> None:
    header = _VERDICT_COLUMNS if has_verdict else LABEL_COLUMNS
    format_row = _format_verdict_row if has_verdict else format_label_row
    rows = [
        (*format_row(prediction), *(f"{value:.0%}" for value in values))
        for prediction, *values in zip(batch.predictions, *batch.extra.values(), strict=True)
    ]
    display.print_table((*header, *batch.extra), rows)


def _format_verdict_row(prediction: Prediction) -> Sequence[str]:
    # The label of an unknown reject can be the good class, which would read as a pass.
    label = "unknown defect" if prediction.unknown else str(prediction.label)
    confidence, novelty = _format_confidence(prediction), f"{prediction.novelty:.3f}"
    return str(prediction.path), str(prediction.verdict), label, confidence, novelty


def _format_confidence(prediction: Prediction) -> str:
    return "" if prediction.confidence is None else f"{prediction.confidence:.0%}"


def format_label_row(prediction: Prediction) -> Sequence[str]:
    """Return the cells of `LABEL_COLUMNS`."""
    return (
        str(prediction.path),
        str(prediction.label),
        _format_confidence(prediction),
        "unknown" if prediction.unknown else "",
        format_truncated_list(prediction.candidates[1:], 3),
    )
