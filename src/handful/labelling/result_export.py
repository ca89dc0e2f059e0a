"""The outputs of a labelling session: the model, the result table and the sorted copies."""

import hashlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from handful.core.predictions import PASS, REJECT, Prediction
from handful.labelling.annotations import NEGATIVE_ANNOTATION, UNLABELLED, Annotation
from handful.labelling.pool_predictions import PoolPredictions
from handful.labelling.session import LabellingSession
from handful.labelling.store_format import TABLE_DIGESTS_KEY
from handful.model import Model
from handful.outputs.results import ResultBatch, write_results
from handful.outputs.sorted_copies import SortResult, check_copy_destination, sort_copies
from handful.utils.errors import InputError
from handful.utils.storage import compute_file_digest


@dataclass(frozen=True)
class ExportSummary:
    """The result of `export_results`.

    Attributes:
        row_count: The number of rows in the table. The other counts are subsets of these.
        checked_count: The rows that the user labelled.
        copies: None if no copies were requested.
        errors: One message for each file that was omitted.
    """

    model: Model
    row_count: int
    checked_count: int
    rejected_count: int
    unknown_count: int
    copies: SortResult | None
    errors: list[str]


def get_sibling_path(model_directory: Path, suffix: str) -> Path:
    """Return `model_directory` with `suffix` appended; a path inside it if it has no name."""
    if not model_directory.name:
        return model_directory / suffix.removeprefix("-")
    return model_directory.parent / f"{model_directory.name}{suffix}"


def get_default_table_path(session: LabellingSession) -> Path:
    """Return MODEL-labels.csv, or a numbered variant if that file must not be overwritten.

    Only an unedited table that `export_results` wrote for the same image pool may be overwritten.
    """
    with session.lock:
        table_digests = session.store.read_metadata(TABLE_DIGESTS_KEY) or {}
        previous_digest = table_digests.get(_hash_pool(session))
    suffixes = itertools.chain(["-labels.csv"], (f"-labels-{n}.csv" for n in itertools.count(2)))
    paths = (get_sibling_path(session.repository.directory, suffix) for suffix in suffixes)
    return next(
        path
        for path in paths
        if not os.path.lexists(path)
        or (path.is_file() and compute_file_digest(path) == previous_digest)
    )


def _hash_pool(session: LabellingSession) -> str:
    """Hash the paths and the file signatures, which distinguish images under the same paths."""
    pool = session.pool
    paths = (str(Path(path).absolute()) for path in pool.paths[: pool.input_count])
    entries = sorted(zip(paths, pool.file_signatures, strict=True))
    return hashlib.sha256(ascii(entries).encode()).hexdigest()[:16]


def export_results(
    session: LabellingSession, table_path: Path, copy_directory: Path | None
) -> ExportSummary:
    """Save the model, and write a label for every image to `table_path`.

    It blocks until the pool is encoded. With `copy_directory`, it also copies each image to its
    class directory there. The session remains usable.
    """
    pool = session.pool
    pool.wait_for_views(pool.first_stage_weights, np.arange(len(pool)))
    session.updater.allows_single_class = True
    if not (result := session.save_model()):
        if good_class := session.repository.metadata.good_class:
            raise InputError(f"The good class '{good_class}' has no image yet. Label some first.")
        raise InputError("No image has a class yet. Label some first.")
    model, labelled = result
    predictions = session.predictor.predict(model, labelled, wait=True)
    session.save_with_estimate(predictions)
    rows, checked = _list_result_rows(session, predictions)
    labels = model.classes.tolist()
    write_results(table_path, [ResultBatch(rows, checked=checked)], labels, model.good_class)
    with session.lock:
        table_digests = session.store.read_metadata(TABLE_DIGESTS_KEY) or {}
        digest = compute_file_digest(table_path) if table_path.is_file() else ""
        session.store.write_metadata(
            TABLE_DIGESTS_KEY, table_digests | {_hash_pool(session): digest}
        )
    errors = [message for row, message in sorted(pool.errors.items()) if row < pool.input_count]
    copies = _copy_images(session, model, rows, copy_directory) if copy_directory else None
    return ExportSummary(
        model,
        row_count=len(rows),
        checked_count=sum(checked),
        rejected_count=sum(row.verdict == REJECT for row in rows),
        unknown_count=sum(row.unknown for row in rows),
        copies=copies,
        errors=errors + copies.errors if copies else errors,
    )


def _copy_images(
    session: LabellingSession, model: Model, rows: list[Prediction], copy_directory: Path
) -> SortResult:
    classes = [str(label) for label in model.classes.tolist()]
    # Pool images are exempt, since their directories are not class directories.
    input_paths = set(session.pool.paths[: session.pool.input_count])
    example_paths = [path for path in model.examples.paths if path not in input_paths]
    check_copy_destination(copy_directory, examples=example_paths, classes=classes)
    images = [(str(row.path), None if row.unknown else str(row.label)) for row in rows]
    return sort_copies(images, classes, copy_directory)


def _list_result_rows(
    session: LabellingSession, predictions: PoolPredictions
) -> tuple[list[Prediction], list[bool]]:
    """Return a row for every readable file, in input order, and whether the user labelled it."""
    pool = session.pool
    annotations = session.get_annotations()
    rows = []
    checked = []
    for row, path in enumerate(pool.paths[: pool.input_count]):
        key = pool.keys.get(row, "")
        if prediction := predictions.by_index.get(predictions.index_by_key.get(key, -1)):
            annotation = annotations.get(key, UNLABELLED)
            rows.append(
                _apply_annotation(prediction._replace(path=path), annotation, predictions.model)
            )
            checked.append(annotation.is_labelled)
    return rows, checked


def _apply_annotation(prediction: Prediction, annotation: Annotation, model: Model) -> Prediction:
    """Override `prediction` with `annotation`, even if the fit dropped it as a duplicate."""
    has_verdict = prediction.verdict is not None
    if annotation == NEGATIVE_ANNOTATION:
        return prediction._replace(unknown=True, verdict=REJECT if has_verdict else None)
    if annotation.kind != "class":
        return prediction
    label = prediction.label if str(prediction.label) == annotation.label else annotation.label
    verdict = None
    if has_verdict:
        verdict = PASS if annotation.label == str(model.good_class) else REJECT
    return prediction._replace(
        label=label, confidence=1.0, unknown=False, candidates=[], verdict=verdict
    )
