"""The HTML report: one self-contained page, whose script renders only the visible part."""

import base64
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from handful.core.examples import EncodedExamples
from handful.core.neighbors import find_nearest_neighbours
from handful.core.predictions import REJECT, Prediction, PredictionBatch
from handful.core.report import CrossValidationReport
from handful.data.images.depth import DepthScale
from handful.data.labels import choose_negative_label
from handful.data.tabular.parsing import escape_path_cell
from handful.encoders.features import Features
from handful.model import Model
from handful.outputs.diagnostics import describe_predictions
from handful.outputs.embedding import compute_tsne_embedding
from handful.outputs.html_rendering import (
    format_heat_gradient,
    render_heat_overlay,
    render_page,
    render_thumbnail,
)
from handful.outputs.results import build_result_batch
from handful.pipeline.statistics import PredictionStatistics
from handful.utils.errors import UnreadableImage
from handful.utils.hardware import map_in_parallel
from handful.utils.progress import track_progress

# Above this many images, the page displays the most uncertain, and only counts the rest.
MAX_DISPLAYED_IMAGES = 20_000
_MAX_MATRIX_CLASSES = 30
_MAX_CANDIDATES = 4
_NEIGHBOR_COUNT = 3
# Pairs of a rank and a size: images and examples below that rank get thumbnails with that longer
# side. The rest are smaller, which keeps the file small enough to send.
_THUMBNAIL_SIDES = ((120, 560), (1500, 240))
_MIN_THUMBNAIL_SIDE = 120
_JPEG_QUALITY = 65


class _Thumbnail(NamedTuple):
    path: str
    digest: str | None
    side: int
    heat_map: Features | None = None


def render_report(
    model: Model,
    batch: PredictionBatch,
    read_errors: Sequence[str],
    coverage: float,
    commands: str | None,
) -> bytes:
    """Render `batch`. The shell `commands` apply the corrections and repeat the run."""
    predictions = batch.to_predictions()
    rows = sorted(predictions, key=lambda row: _get_review_priority(predictions[row]))[
        :MAX_DISPLAYED_IMAGES
    ]
    examples = model.examples
    if model.negatives:
        examples = examples.concatenate(model.negatives) if examples else model.negatives
    weights = model.predictor.info.similarity_weights
    views, _ = batch.features.fetch_views(weights, np.array(rows, np.intp))
    features = views.concatenate_views(weights)
    example_features = features[:0]
    neighbors: list[list[int]] = [[] for _ in rows]
    if examples:  # Classes may have only their names.
        example_features = examples.features.concatenate_views(weights)
        neighbor_count = min(_NEIGHBOR_COUNT, len(examples))
        neighbors = find_nearest_neighbours(features, example_features, neighbor_count)[0].tolist()
    rows_by_name = {name: row for row, name in enumerate(examples.names)}
    issues = {rows_by_name[issue.example]: issue for issue in model.report.suspects}
    example_rows = list(dict.fromkeys([*issues, *chain.from_iterable(neighbors)]))
    example_indices = {row: index for index, row in enumerate(example_rows)}
    class_indices = {str(name): index for index, name in enumerate(model.classes.tolist())}

    image_entries = [
        _build_image_entry(predictions[row], class_indices)
        | {"neighbourIndices": [example_indices[neighbor] for neighbor in row_neighbors]}
        for row, row_neighbors in zip(rows, neighbors, strict=True)
    ]
    example_entries = [
        _build_example_entry(examples, row, class_indices, is_negative=row >= len(model.examples))
        for row in example_rows
    ]
    for row, issue in issues.items():
        example_entries[example_indices[row]]["predictedLabel"] = str(issue.looks_like)
    thumbnails = [
        _Thumbnail(
            str(predictions[row].path), None, _get_thumbnail_side(rank), batch.heat_maps.get(row)
        )
        for rank, row in enumerate(rows)
    ]
    thumbnails += [
        _Thumbnail(examples.names[row], examples.digests[row], _get_thumbnail_side(rank))
        for rank, row in enumerate(example_rows)
    ]
    encoded = _encode_thumbnails(
        thumbnails, model.encoder.depth_scale if model.encoder else DepthScale()
    )
    points = (
        compute_tsne_embedding(np.concatenate([features, example_features[example_rows]]))
        .round(4)
        .tolist()
    )
    for entry, images, point in zip(image_entries + example_entries, encoded, points, strict=True):
        entry.update(images, embedding=point)
        if (csv_path := escape_path_cell(str(entry["path"]))) != entry["path"]:
            entry["csvPath"] = csv_path

    statistics = PredictionStatistics(model)
    results = build_result_batch(batch)
    statistics.add_predictions(results.predictions, results.is_example)
    data = {
        "classes": [
            {"name": str(label), "count": statistics.label_counts[label]}
            for label in model.classes.tolist()
        ],
        "unknownCount": statistics.unknown_count,
        "goodClass": batch.rule.good_index,
        "negativeLabel": choose_negative_label(list(class_indices)),
        "images": image_entries,
        "examples": example_entries,
    }
    return render_page(
        "report.html",
        data=data,
        image_count=len(predictions),
        has_label_issues=bool(issues),
        diagnostics=describe_predictions(statistics, max_label_issues=0),
        read_errors=read_errors,
        coverage=coverage,
        confusion_matrix=_build_confusion_matrix(model.report),
        reject_count=sum(prediction.verdict == REJECT for prediction in predictions.values()),
        heat_gradient=format_heat_gradient() if batch.heat_maps else None,
        commands=commands,
    )


def _build_image_entry(prediction: Prediction, class_indices: Mapping[str, int]) -> dict[str, Any]:
    confidence, candidates = prediction.confidence, prediction.candidates
    return {
        "path": prediction.path,
        "classIndex": class_indices[str(prediction.label)],
        "confidence": None if confidence is None else round(confidence, 3),
        "unknown": prediction.unknown,
        "verdict": prediction.verdict,
        "alternativeIndices": [class_indices[str(name)] for name in candidates[1:_MAX_CANDIDATES]],
        "omittedAlternativeCount": max(0, len(candidates) - _MAX_CANDIDATES),
    }


def _build_example_entry(
    examples: EncodedExamples, row: int, class_indices: Mapping[str, int], *, is_negative: bool
) -> dict[str, Any]:
    return {
        "path": examples.names[row],
        "classIndex": None if is_negative else class_indices[str(examples.labels[row])],
        "unknown": is_negative,
        "isExample": True,
    }


def _get_review_priority(prediction: Prediction) -> tuple[bool, float]:
    """Sort rejected or unknown images first, by descending novelty; then by rising confidence."""
    is_flagged = prediction.unknown or prediction.verdict == REJECT
    if is_flagged or prediction.confidence is None:
        return not is_flagged, -prediction.novelty
    return True, prediction.confidence


def _build_confusion_matrix(report: CrossValidationReport) -> dict[str, Any]:
    """Return the matrix of all classes, or of the `_MAX_MATRIX_CLASSES` most confused ones."""
    totals: Counter[Any] = Counter()
    for actual, _, count in report.confusion:
        totals[actual] += count
    ranked = [name for *pair, _ in report.count_confused_pairs() for name in pair] + list(totals)
    names = sorted(list(dict.fromkeys(ranked))[:_MAX_MATRIX_CLASSES])
    cells = {(actual, predicted): count for actual, predicted, count in report.confusion}
    rows = [
        (actual, totals[actual], [cells.get((actual, predicted), 0) for predicted in names])
        for actual in names
    ]
    return {"names": names, "rows": rows, "is_truncated": len(set(ranked)) > len(names)}


def _get_thumbnail_side(rank: int) -> int:
    return next((side for limit, side in _THUMBNAIL_SIDES if rank < limit), _MIN_THUMBNAIL_SIDE)


def _encode_thumbnails(thumbnails: Sequence[_Thumbnail], scale: DepthScale) -> list[dict[str, str]]:
    """Return each image and its heat map overlay in base 64.

    The image is empty if its file is missing or no longer has the expected digest.
    """

    def encode_thumbnail(thumbnail: _Thumbnail) -> dict[str, str]:
        try:
            jpeg = render_thumbnail(
                thumbnail.path, thumbnail.side, scale, thumbnail.digest, _JPEG_QUALITY
            )
        except UnreadableImage:
            return {"thumbnail": ""}
        contents = {"thumbnail": jpeg}
        if thumbnail.heat_map is not None:
            with Image.open(io.BytesIO(jpeg)) as image:
                contents["heatMap"] = render_heat_overlay(thumbnail.heat_map, image.size)
        return {name: base64.b64encode(content).decode() for name, content in contents.items()}

    encoded = []
    with track_progress("Making thumbnails", len(thumbnails)) as meter:
        for contents in map_in_parallel(encode_thumbnail, thumbnails):
            encoded.append(contents)
            meter.advance()
    return encoded
