"""Rendering a comparison table as Markdown, LaTeX or CSV."""

import re
from collections.abc import Callable
from itertools import chain
from string import ascii_lowercase
from typing import Any, NamedTuple

from tabulate import tabulate

from handful.core.evaluation_result import EvaluationResult
from handful.data.tabular.parsing import encode_csv_rows
from handful.outputs.evaluation import describe_queries, format_csv_cell
from handful.research.reporting.scores import ComparisonRow, ScoreTable
from handful.utils.errors import create_unknown_name_error


class _MeasureFormat(NamedTuple):
    title: str
    scale: int
    decimals: int


class _Markup(NamedTuple):
    """A markup language's escape function and format strings."""

    escape: Callable[[str], str]
    bold: str
    superscript: str


class _TableCells(NamedTuple):
    """The formatted cells of a table.

    Attributes:
        blocks: The inductive rows, then the transductive rows; an empty block is omitted.
        text_column_count: The number of leading columns that hold text instead of numbers.
    """

    header: list[str]
    blocks: list[list[list[str]]]
    text_column_count: int


_MEASURE_FORMATS = {
    "accuracy": _MeasureFormat("Accuracy in %", 100, 2),
    "squared_error": _MeasureFormat("Squared error", 1, 3),
    "return": _MeasureFormat("Return", 1, 2),
}
_SPLIT_TITLES: dict[str | None, str] = {"train": "training", "val": "validation", "test": "test"}
# The accuracies that papers report for the generalised and zero-shot tests.
_ACCURACY_METRICS = ("base", "novel", "T1", "u", "s", "H")
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # At the start of a row, these would be parsed as arguments of the preceding line break.
    "[": "{[}",
    "*": "{*}",
}


def render_table(table: ScoreTable, style: str) -> str:
    """Render `table` in the `style` `markdown`, `latex` or `csv`."""
    renderers = {"markdown": _render_markdown, "latex": _render_latex, "csv": _render_csv}
    if style not in renderers:
        raise create_unknown_name_error("table style", style, renderers)
    return renderers[style](table)


def _render_markdown(table: ScoreTable) -> str:
    markup = _Markup(_escape_markdown, "**{}**", "<sup>{}</sup>")
    header, blocks, text_column_count = _format_cells(table, markup)
    alignments = ["left"] * text_column_count + ["right"] * (len(header) - text_column_count)
    body = tabulate([*chain(*blocks)], header, "pipe", disable_numparse=True, colalign=alignments)
    return f"{body}\n\n{_format_caption(table, markup)}\n"


def _render_latex(table: ScoreTable) -> str:
    markup = _Markup(_escape_latex, r"\textbf{{{}}}", r"\textsuperscript{{{}}}")
    header, blocks, text_column_count = _format_cells(table, markup)
    alignments = "l" * text_column_count + "r" * (len(header) - text_column_count)
    widths = [max(map(len, column)) for column in zip(header, *chain(*blocks), strict=True)]

    def format_line(cells: list[str]) -> str:
        return "    " + " & ".join(map(str.ljust, cells, widths)) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"  \centering",
        rf"  \caption{{{_format_caption(table, markup)}}}",
        rf"  \begin{{tabular}}{{{alignments}}}",
        r"    \toprule",
        format_line(header),
    ]
    for block in blocks:
        lines += [r"    \midrule", *map(format_line, block)]
    lines += [r"    \bottomrule", r"  \end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _render_csv(table: ScoreTable) -> str:
    records = [_build_csv_record(table, row) for row in table.rows]
    header = list(dict.fromkeys(key for record in records for key in record))
    lines = [[format_csv_cell(record.get(key)) for key in header] for record in records]
    return encode_csv_rows([header, *lines]).decode(errors="replace")


def _collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace and control characters with one space."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", _collapse_whitespace(text))


def _escape_latex(text: str) -> str:
    escaped = _collapse_whitespace(text).translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # Prevents the dash ligature.


def _format_cells(table: ScoreTable, markup: _Markup) -> _TableCells:
    rows = table.rows
    columns = _format_text_columns(table, markup)
    text_column_count = len(columns)
    if any(len(row.seeds) > 1 for row in rows):
        columns.append(("Seeds", [str(len(row.seeds)) for row in rows]))
    for column in table.columns:
        results = [row.results[column] for row in rows]
        best_rows = table.find_best_rows(column)
        scores = [_format_score(row, column, row in best_rows, markup) for row in rows]
        columns.append((_format_shot_heading(results[0]), scores))
        for name in _ACCURACY_METRICS:
            if all(name in result.metrics for result in results):
                values = [_format_number(result, result.metrics[name]) for result in results]
                columns.append((name, values))
    inductive_lines: list[list[str]] = []
    transductive_lines: list[list[str]] = []
    for index, row in enumerate(rows):
        block = transductive_lines if row.transductive else inductive_lines
        block.append([cells[index] for _, cells in columns])
    return _TableCells(
        header=[heading for heading, _ in columns],
        blocks=[block for block in (inductive_lines, transductive_lines) if block],
        text_column_count=text_column_count,
    )


def _format_text_columns(table: ScoreTable, markup: _Markup) -> list[tuple[str, list[str]]]:
    """Return the heading and the cells of each non-numeric column."""
    rows = table.rows
    footnote_marks = _assign_footnote_marks(table)

    def format_name(row: ComparisonRow) -> str:
        marks = ",".join(footnote_marks[note] for note in row.notes)
        return markup.escape(row.name) + (markup.superscript.format(marks) if marks else "")

    columns = [
        ("Method", [format_name(row) for row in rows]),
        ("Backbone", [markup.escape(str(row.backbone)) for row in rows]),
        ("Transductive", ["yes" if row.transductive else "no" for row in rows]),
    ]
    if any(row.trained_on not in (None, table.tested_on) for row in rows):
        columns.append(("Trained on", [markup.escape(row.trained_on or "") for row in rows]))
    return columns


def _format_score(row: ComparisonRow, column: int, is_best: bool, markup: _Markup) -> str:
    """Format a score as `mean ± ci95 (standard deviation between seeds)`."""
    result = row.results[column]
    text = _format_number(result, result.mean)
    if is_best:
        text = markup.bold.format(text)
    text += markup.escape(f" ± {_format_number(result, result.ci95)}")
    seed_std = row.compute_seed_std(column)
    return text if seed_std is None else f"{text} ({_format_number(result, seed_std)})"


def _format_shot_heading(result: EvaluationResult) -> str:
    return f"{result.shape.shots}-shot" if result.shape.shots else "Zero-shot"


def _format_number(result: EvaluationResult, value: float | None) -> str:
    """Format `value` in the unit of `result.measure`; None becomes an empty string."""
    _, scale, decimals = _MEASURE_FORMATS[result.measure]
    return "" if value is None else f"{scale * value:z.{decimals}f}"


def _assign_footnote_marks(table: ScoreTable) -> dict[str, str]:
    """Map each distinct note to a mark: a to z, then aa, bb and so on."""
    notes = dict.fromkeys(note for row in table.rows for note in row.notes)
    return {
        note: ascii_lowercase[index % 26] * (1 + index // 26) for index, note in enumerate(notes)
    }


def _describe_tasks(table: ScoreTable) -> tuple[str, str]:
    """Return a sentence on the measure and tasks, and the sampling unit of the intervals."""
    result = table.rows[0].results[0]
    shape = result.shape
    measure = _MEASURE_FORMATS[result.measure].title
    dataset = table.tested_on
    split = _SPLIT_TITLES.get(table.split)
    if shape.ways is None:
        tasks = f"{shape.episodes:,} {split} tasks of {dataset}, with {shape.queries} queries each"
        return f"{measure} on {tasks}.", "tasks"
    if shape.episodes == 1:
        splits = f"training and {split}" if table.generalised else split
        return f"{measure} among all {shape.ways:,} {splits} classes of {dataset}.", "classes"
    details = [f"{shape.ways}-way", *describe_queries(shape)]
    if (draw := shape.sampling_options.get("draw")) is not None:
        details.append(f"the fixed shots of draw {draw}")
    classes = f"the {split} classes of {dataset}" if split else dataset
    sentence = f"{measure} on {classes}, over {shape.episodes:,} episodes: {', '.join(details)}."
    return sentence, "episodes"


def _format_caption(table: ScoreTable, markup: _Markup) -> str:
    task_sentence, unit = _describe_tasks(table)
    max_seed_count = max(len(row.seeds) for row in table.rows)
    sentences = [task_sentence]
    if len(table.rows) > 1:
        sentences.append(f"All rows have the same {unit}.")
    interval = f"After ± is the 95% interval over {unit}"
    if max_seed_count > 1:
        interval += ", and in brackets the standard deviation between training seeds"
    sentences.append(f"{interval}.")
    if max_seed_count == 1:
        sentences.append("Each row has one training seed, so the spread between seeds is unknown.")
    if best_rows := table.find_best_rows(0):
        best = "the best"
        if len({row.transductive for row in table.rows}) > 1:
            groups = {"transductive" if row.transductive else "inductive" for row in best_rows}
            best = " and ".join(f"the best {group}" for group in sorted(groups))
        noise_sources = f"{unit} or seeds" if max_seed_count > 1 else unit
        sentences.append(
            f"In bold: {best} score, and any behind it by no more than the {noise_sources} explain."
        )
    footnotes = [
        f"{markup.superscript.format(mark)} {markup.escape(note[0].upper() + note[1:])}."
        for note, mark in _assign_footnote_marks(table).items()
    ]
    return " ".join([*map(markup.escape, sentences), *footnotes])


def _build_csv_record(table: ScoreTable, row: ComparisonRow) -> dict[str, Any]:
    """Return the CSV cells of `row` by column name, with one number per cell."""
    record: dict[str, Any] = {
        "method": row.name,
        "backbone": row.backbone.name,
        "pretrained": row.backbone.pretrained,
        "transductive": row.transductive,
        "trained_on": row.trained_on,
        "tested_on": table.tested_on,
        "ways": row.results[0].shape.ways,
        "seeds": len(row.seeds) or None,
    }
    for column, result in enumerate(row.results):
        heading = _format_shot_heading(result).lower()
        difference = result.difference
        values = {"ci95": result.ci95, "seed_sd": row.compute_seed_std(column)}
        for name in _ACCURACY_METRICS:
            if name in result.metrics:
                values[name] = result.metrics[name]
        values["difference"] = difference.mean if difference else None
        values["difference_ci95"] = difference.ci95 if difference else None
        record[heading] = _format_number(result, result.mean)
        for name, value in values.items():
            record[f"{heading} {name}"] = _format_number(result, value)
        is_significant = row.differs_significantly(table.rows[0], column) if difference else None
        record[f"{heading} difference_clear"] = is_significant
    return record | {
        "settings": row.settings or None,
        "notes": "; ".join(row.notes),
        "runs": [str(directory) for directory in row.runs] or None,
    }
