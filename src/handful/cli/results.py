"""Prints the results of `evaluate`: a table on a terminal, CSV in a pipe, or JSON."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol, Self

from handful.cli import display
from handful.core.evaluation_result import ClassScore, EvaluationResult
from handful.outputs.evaluation import describe_tasks, format_csv_cell
from handful.utils.errors import format_truncated_list

_SIGNIFICANCE_LABELS = {True: "yes", False: "no", None: "one seed"}
_MAX_LISTED_CONFUSIONS = 3


class _PrintableRow(Protocol):
    """The members of the research wing's `ComparisonRow` that are printed."""

    name: str
    backbone: object
    results: Sequence[EvaluationResult]
    seeds: Sequence[int]
    notes: Sequence[str]

    def compute_seed_std(self, column: int) -> float | None: ...
    def differs_significantly(self, other: Self, column: int) -> bool | None: ...


class _PrintableTable(Protocol):
    """The members of the research wing's `ComparisonTable` that are printed."""

    rows: Sequence[_PrintableRow]
    columns: range
    tested_on: str

    def as_json(self, *, per_episode: bool = False) -> list[dict[str, Any]]: ...
    def text(self, style: str) -> str: ...


class _ResultCells(NamedTuple):
    method: str
    score: str
    difference: str
    protocol: str
    metrics: str


def print_results(
    results: list[EvaluationResult], as_json: bool, per_episode: bool = False
) -> None:
    """Print the results of one or more methods on the same tasks."""
    if as_json:
        display.print_json([result.to_json_dict(per_episode=per_episode) for result in results])
    elif display.is_terminal():
        first_result = results[0]
        display.print_message(describe_tasks(first_result.shape))
        header = ("method", _format_measure_name(first_result), "difference", "protocol", "notes")
        display.print_table(header, [_format_result_cells(result) for result in results])
        if first_result.class_scores:
            _print_class_scores(first_result.class_scores)
    else:
        _print_csv([result.to_json_dict() for result in results])


def print_comparison(
    table: _PrintableTable, style: str | None, as_json: bool, per_episode: bool
) -> None:
    """Print the results of several runs or shot counts. A `style` selects a table for a paper."""
    if style:
        display.print_bytes(table.text(style).encode(errors="replace"))
    elif as_json:
        display.print_json(table.as_json(per_episode=per_episode))
    elif display.is_terminal():
        for column in table.columns:
            _print_comparison_column(table, column)
    else:
        _print_csv(table.as_json())


def _print_comparison_column(table: _PrintableTable, column: int) -> None:
    """Print the results for one shot count, omitting fields that are empty in every row."""
    baseline = table.rows[0]
    result = baseline.results[column]
    measure = _format_measure_name(result)
    header = ["method", "backbone", measure, "seeds", "difference", "clear", "protocol", "notes"]
    rows = [_format_comparison_row(row, baseline, column) for row in table.rows]
    is_populated = [any(cells) for cells in zip(*rows, strict=True)]
    separator = "\n" if column else ""
    display.print_message(f"{separator}{table.tested_on}: {describe_tasks(result.shape)}")
    display.print_table(
        list(compress(header, is_populated)), [list(compress(row, is_populated)) for row in rows]
    )


def _format_comparison_row(row: _PrintableRow, baseline: _PrintableRow, column: int) -> list[str]:
    result = row.results[column]
    cells = _format_result_cells(result)
    significance = ""
    if result.difference:
        significance = _SIGNIFICANCE_LABELS[row.differs_significantly(baseline, column)]
    seed_summary = ""
    if (seed_std := row.compute_seed_std(column)) is not None:
        seed_summary = f"{len(row.seeds)}, sd {_get_display_scale(result) * seed_std:.2f}"
    notes = [cells.metrics, *(note for note in row.notes if note not in cells.metrics)]
    return [
        row.name,
        str(row.backbone),
        cells.score,
        seed_summary,
        cells.difference,
        significance,
        cells.protocol,
        ", ".join(filter(None, notes)),
    ]


def _format_measure_name(result: EvaluationResult) -> str:
    return result.measure.replace("accuracy", "accuracy %").replace("_", " ")


def _get_display_scale(result: EvaluationResult) -> int:
    return 100 if result.measure == "accuracy" else 1


def _format_result_cells(result: EvaluationResult) -> _ResultCells:
    scale = _get_display_scale(result)
    difference_text = ""
    if difference := result.difference:
        difference_text = f"{scale * difference.mean:+.2f} ± {scale * difference.ci95:.2f}"
    format_spec = ".1%" if result.measure == "accuracy" else ".1f"
    metrics = [
        value if isinstance(value, str) else f"{name} {value:{format_spec}}"
        for name, value in result.metrics.items()
    ]
    return _ResultCells(
        method=result.method,
        score=f"{scale * result.mean:.2f} ± {scale * result.ci95:.2f}",
        difference=difference_text,
        protocol="transductive" if result.transductive else "inductive",
        metrics=", ".join(metrics),
    )


def _print_csv(records: Sequence[dict[str, Any]]) -> None:
    """Print one row per record, with a column for each entry of its `metrics`."""
    flat_records = [record | record["metrics"] for record in records]
    keys = dict.fromkeys(key for record in flat_records for key in record if key != "metrics")
    rows = [[format_csv_cell(record.get(key)) for key in keys] for record in flat_records]
    display.print_rows(list(keys), rows)


def _print_class_scores(class_scores: Sequence[ClassScore]) -> None:
    """Print the classes by ascending accuracy, so those that need more examples come first."""
    rows = []
    for score in sorted(class_scores, key=lambda score: score.accuracy):
        confusions = [f"{label} ({count:,})" for label, count in score.confusion_counts.items()]
        rows.append(
            (
                str(score.label),
                f"{score.correct_count:,} of {score.image_count:,}",
                f"{100 * score.accuracy:.1f}",
                format_truncated_list(confusions, _MAX_LISTED_CONFUSIONS),
            )
        )
    display.print_table(("class", "right", "accuracy %", "mistaken for"), rows)
