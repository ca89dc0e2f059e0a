"""Formats evaluation results: descriptions of the tasks, and CSV cells."""

import json

from handful.core.evaluation_result import EpisodeShape, ModelShape
from handful.data.tabular.parsing import escape_text_cell


def describe_tasks(shape: EpisodeShape) -> str:
    """Return a one-line heading with the size and number of the evaluation tasks."""
    if isinstance(shape, ModelShape):
        if shape.ways == 1:
            return f"{shape.image_count:,} images inspected"
        return f"{shape.image_count:,} images among {shape.ways:,} classes"
    if shape.ways is None:
        return (
            f"{shape.episodes:,} tasks, each with {shape.shots} shots and {shape.queries} queries"
        )
    task_size = f"{shape.ways:,}-way {shape.shots}-shot"
    if shape.episodes == 1:
        return f"One {task_size} task; accuracies and intervals are over its classes"
    return ", ".join([f"{shape.episodes:,} episodes", task_size, *describe_queries(shape)])


def describe_queries(shape: EpisodeShape) -> list[str]:
    """Return phrases for the query count, any class imbalance and any unlabelled images."""
    phrases = [f"{shape.queries} queries per class"]
    if imbalance := shape.sampling_options.get("imbalance"):
        phrases.append(f"skewed by Dirichlet({imbalance:g})")
    if unlabelled_count := shape.sampling_options.get("unlabelled"):
        phrases.append(f"{unlabelled_count} unlabelled per class")
    return phrases


def format_csv_cell(value: object) -> str:
    """Format a JSON value as a CSV cell, escaping text that a spreadsheet would evaluate."""
    if isinstance(value, str):
        return escape_text_cell(value)
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)
