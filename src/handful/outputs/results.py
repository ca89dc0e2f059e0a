"""The result file: one row per image, which users can correct and pass back as examples."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from handful.core.predictions import NOT_AN_EXAMPLE, Prediction, PredictionBatch
from handful.data.labels import choose_negative_label
from handful.outputs.table_writer import Column, write_table


class ResultBatch(NamedTuple):
    """Consecutive rows of a result file.

    Attributes:
        extra: Additional numeric columns by name, with one value per prediction.
        checked: For each prediction, whether the user confirmed it. A confirmed unknown row is
            written with the label `unknown`.
        is_example: For each prediction, whether the image is an example of the model.
    """

    predictions: Sequence[Prediction]
    extra: Mapping[str, Sequence[float]] = {}
    checked: Sequence[bool] | None = None
    is_example: Sequence[bool] = ()


def build_result_batch(batch: PredictionBatch, *, with_probabilities: bool = False) -> ResultBatch:
    """Return the scored rows of `batch`, optionally with a probability column for each class."""
    predictions = batch.to_predictions()
    rows = list(predictions)
    extra: dict[str, Any] = {}
    if with_probabilities:
        columns = zip(batch.rule.classes, batch.probabilities[rows].T, strict=True)
        extra = {f"probability_{name}": column.tolist() for name, column in columns}
    is_example = (batch.example_classes[rows] != NOT_AN_EXAMPLE).tolist()
    return ResultBatch(list(predictions.values()), extra, is_example=is_example)


def write_results(
    path: Path, batches: Iterable[ResultBatch], classes: Sequence[Any], good_class: Any = None
) -> None:
    """Write one or more `batches` in the format of `path`'s suffix, backing up an edited file."""
    columns = (build_result_columns(batch, classes, good_class) for batch in batches)
    write_table(path, columns, classes)


def write_label_template(path: Path, image_paths: Sequence[str]) -> None:
    """Write a `path,label` table with blank labels, backing up an edited file."""
    labels = [None] * len(image_paths)
    write_table(path, [[Column("path", "path", image_paths), Column("label", "label", labels)]])


def build_result_columns(
    batch: ResultBatch, classes: Sequence[Any], good_class: Any = None
) -> list[Column]:
    """Return the columns of a result file.

    The first of `candidates`, `model_outcome` and `good_class` record the model's prediction, so
    that the reader can detect an edit of `label`, `unknown` or `verdict`.
    """
    rows = batch.predictions
    checked = batch.checked or [False] * len(rows)
    labels = [row.label for row in rows]
    confidences = [row.confidence for row in rows]
    for index, is_checked in enumerate(checked):
        # A typed column of integer labels cannot hold the text, and `unknown` suffices there.
        if is_checked and rows[index].unknown and isinstance(labels[index], str):
            labels[index] = choose_negative_label(classes)
            confidences[index] = None
    candidates = [list(dict.fromkeys([row.label, *row.candidates])) for row in rows]
    columns = [
        Column("path", "path", [str(row.path) for row in rows]),
        Column("label", "label", labels),
        Column("confidence", "float", confidences),
        Column("unknown", "bool", [bool(row.unknown) for row in rows]),
        Column("novelty", "float", [row.novelty for row in rows]),
        Column("candidates", "labels", candidates),
    ]
    if good_class is not None:
        columns.append(Column("verdict", "text", [row.verdict for row in rows]))
    columns += [Column(name, "float", values) for name, values in batch.extra.items()]
    outcomes = ["unknown" if row.unknown else "known" for row in rows]
    columns.append(Column("model_outcome", "text", outcomes))
    if good_class is not None:
        columns.append(Column("good_class", "label", [good_class] * len(rows)))
    return [*columns, Column("checked", "mark", [bool(value) for value in checked])]
