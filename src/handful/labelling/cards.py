"""The view model of the labelling page: lists of images with their annotations and predictions."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from handful.core.arrays import IndexArray
from handful.core.neighbors import find_nearest_neighbours
from handful.labelling.acquisition import COLD_START_COUNT, build_shortlist
from handful.labelling.annotation_state import find_labelled_keys
from handful.labelling.annotations import NEGATIVE_ANNOTATION, Annotation
from handful.labelling.label_margins import compute_label_margins
from handful.labelling.labelled_set import LabelSnapshot, locate_image
from handful.labelling.session import LabellingSession
from handful.labelling.suggesting import select_with_head

# While the pool is being encoded, the first batch waits for this many images.
_MIN_ENCODED_COUNT = 128
_MAX_RANDOM_CANDIDATES = 1000
_NEIGHBOUR_COUNT = 3
# Seconds that a new batch waits for its first predictions, and for a refit to the latest labels.
_FIRST_PREDICTION_TIMEOUT = 2.0
_REFIT_TIMEOUT = 0.1


@dataclass(frozen=True)
class Card:
    """An image, with its annotation or its prediction.

    Attributes:
        path: The absolute file path.
        suggested_labels: The predicted label and any close runner-up. For a label issue, the
            class that cross-validation predicts.
        provisional: The prediction is missing, or may change once the background work is done.
        heat_version: Changes with the image's heat map; None if it has none.
    """

    key: str
    path: str
    annotation: Annotation
    suggested_labels: list[str] = field(default_factory=list)
    confidence: float | None = None
    unknown: bool = False
    verdict: str | None = None
    provisional: bool = False
    heat_version: int | None = None
    has_label_issue: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", str(Path(self.path).absolute()))


@dataclass(frozen=True)
class CardQuery:
    """A filter and a sort order for a list of cards.

    Attributes:
        group: Only images with this annotation or predicted outcome; None for all.
        search: Only paths that contain this text, ignoring case.
        order: For annotated images. `atypical` sorts by ascending leave-one-out margin.
    """

    group: Annotation | None = None
    search: str = ""
    order: Literal["latest", "atypical"] = "latest"
    excluded_keys: frozenset[str] = frozenset()


def create_cards(session: LabellingSession, keys: Sequence[str]) -> list[Card]:
    """Return a card without a prediction for each of `keys`."""
    with session.lock:
        return [
            Card(key, session.get_path(key) or "", session.state.get_annotation(key))
            for key in keys
        ]


def get_prediction_fields(
    session: LabellingSession, keys: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return the `Card` fields of the latest prediction, for those of `keys` that have one."""
    predictions = session.predictions
    if not (keys and predictions) or session.updater.list_unapplied_renames():
        return {}
    labelled = session.get_labelled_set()
    if predictions.labelled.metadata_version != labelled.metadata_version:
        return {}  # The predicted classes may have been renamed.
    is_outdated = (
        bool(labelled.pending_rows) or predictions.labelled.signature != labelled.signature
    )
    fields = {}
    for key in keys:
        index = predictions.index_by_key.get(key, -1)
        if prediction := predictions.by_index.get(index):
            fields[key] = {
                "suggested_labels": predictions.list_suggested_labels(index),
                "confidence": prediction.confidence,
                "unknown": prediction.unknown,
                "verdict": prediction.verdict,
                "provisional": is_outdated or bool(predictions.provisional[index]),
                "heat_version": predictions.heat_versions.get(index),
            }
    return fields


def _create_predicted_cards(session: LabellingSession, keys: Sequence[str]) -> list[Card]:
    fields = get_prediction_fields(session, keys)
    return [
        replace(card, **fields[card.key]) if card.key in fields else replace(card, provisional=True)
        for card in create_cards(session, keys)
    ]


def select_next_cards(session: LabellingSession, count: int) -> list[Card] | None:
    """Return the next active learning batch of `count` images; None while too few are encoded."""
    pool = session.pool
    annotations = session.get_annotations()
    labelled = session.get_labelled_set()
    is_encoding = pool.unread_count and not pool.failure
    encoded_rows = pool.get_encoded_rows()
    rows = [
        row
        for key, row in encoded_rows.items()
        if key not in annotations and row not in pool.errors
    ]
    if is_encoding and (len(encoded_rows) < _MIN_ENCODED_COUNT or len(rows) < count):
        return None
    if not rows:
        return []
    candidates = _select_candidates(session, labelled, np.array(rows), annotations, count)
    use_all_stages = (
        labelled.can_use_all_stages
        and len(labelled.examples) >= COLD_START_COUNT
        and int(pool.has_all_stages[candidates].sum()) >= min(4 * count, len(candidates))
    )
    stage_weights = [pool.first_stage_weights]
    if use_all_stages:
        stage_weights.append(pool.encoder.weights)
    features, candidates = pool.fetch_views(stage_weights[-1], candidates)
    # The negatives count as a class here, so that only images near their boundary are selected.
    examples = labelled.build_examples(labelled.images, all_stages=use_all_stages)
    labelled_vectors = labelled.join_first_stage_views(labelled.images)
    indices = select_with_head(features, examples, labelled_vectors, stage_weights, count)
    selected_rows = candidates[indices].tolist()
    pool.request_all_stages(selected_rows)  # They are about to become examples.
    keys = [pool.keys[row] for row in selected_rows]
    _wait_for_predictions(session, labelled, keys)
    return _create_predicted_cards(session, keys)


def _wait_for_predictions(
    session: LabellingSession, labelled: LabelSnapshot, keys: Sequence[str]
) -> None:
    """Wait for a refit if it is fast, or if the batch would otherwise have no predictions."""
    session.predictor.prioritize_images(keys)
    session.request_update()
    if session.get_good_class() is not None:
        return  # Patch scores are too slow. The page shows each one as it arrives.
    if len(labelled.classes | labelled.named_classes) > 1:
        session.wait_for_predictions(
            lambda latest: all(latest.index_by_key.get(key) in latest.by_index for key in keys),
            _FIRST_PREDICTION_TIMEOUT if labelled.named_classes or not session.predictions else 0,
        )
        if session.update_seconds < _REFIT_TIMEOUT and not labelled.pending_rows:
            session.wait_for_predictions(
                lambda latest: latest.labelled.signature == labelled.signature, _REFIT_TIMEOUT
            )


def _select_candidates(
    session: LabellingSession,
    labelled: LabelSnapshot,
    rows: IndexArray,
    annotated_keys: Collection[str],
    count: int,
) -> IndexArray:
    """Return a shortlist of `rows`. Without predictions, it is a random sample."""
    predictions = session.predictions
    if not predictions or len(labelled.examples) < COLD_START_COUNT:
        return rows[:_MAX_RANDOM_CANDIDATES]
    indices = predictions.find_scored_indices(excluded_keys=annotated_keys)
    has_negatives = bool(labelled.negatives)
    shortlist = build_shortlist(predictions.batch, indices, count, has_negatives=has_negatives)
    candidates = np.intersect1d(predictions.rows[shortlist], rows)
    return candidates if len(candidates) >= count else rows[:_MAX_RANDOM_CANDIDATES]


def list_predicted_cards(
    session: LabellingSession, query: CardQuery, max_count: int
) -> tuple[list[Card], int]:
    """Return the least certain predictions that match `query`, and the number of all matches."""
    if not (predictions := session.predictions):
        return [], 0
    labelled_keys = find_labelled_keys(session.get_annotations())
    indices = predictions.find_scored_indices(excluded_keys=labelled_keys | query.excluded_keys)
    indices = indices[predictions.compute_certainty()[indices].argsort(kind="stable")]
    outcome = query.group.label if query.group and query.group != NEGATIVE_ANNOTATION else None
    keys = [
        predictions.keys[index]
        for index in indices.tolist()
        if query.group is None or predictions.outcomes[index] == outcome
    ]
    keys = _filter_by_path(session, keys, query.search)
    return _create_predicted_cards(session, keys[:max_count]), len(keys)


def list_annotated_cards(
    session: LabellingSession, query: CardQuery, max_count: int
) -> tuple[list[Card], int]:
    """Return the annotated images that match `query`, and the number of all matches."""
    annotations = session.get_annotations()
    label_issues = find_label_issues(session)
    keys = [
        key
        for key in reversed(annotations)
        if query.group in (None, annotations[key]) and key not in query.excluded_keys
    ]
    keys = _filter_by_path(session, keys, query.search)
    if query.order == "atypical":
        margins = _compute_margins_by_key(session.get_labelled_set())
        keys.sort(key=lambda key: margins.get(key, np.inf))
    else:
        keys.sort(key=lambda key: key not in label_issues)
    cards = [
        replace(card, suggested_labels=[label_issues[card.key]], has_label_issue=True)
        if card.key in label_issues
        else card
        for card in create_cards(session, keys[:max_count])
    ]
    return cards, len(keys)


def _filter_by_path(session: LabellingSession, keys: list[str], search: str) -> list[str]:
    """Match `search` against the file name; against the whole path if it contains a slash."""

    def normalize_text(text: str) -> str:
        return unicodedata.normalize("NFC", text).casefold().replace("\\", "/")

    if not (search := normalize_text(search.strip())):
        return keys
    paths = (normalize_text(session.get_path(key) or "") for key in keys)
    texts = paths if "/" in search else (path.rpartition("/")[2] for path in paths)
    return [key for key, text in zip(keys, texts, strict=True) if search in text]


def _compute_margins_by_key(labelled: LabelSnapshot) -> dict[str, float]:
    """Return leave-one-out margins. The negatives form a class, since they can be mislabelled."""
    if not (images := labelled.images):
        return {}
    has_all_stages = all(image.has_all_stages for image in images)
    weights = labelled.pool.encoder.weights if has_all_stages else labelled.pool.first_stage_weights
    _, class_indices = np.unique([image.label for image in images], return_inverse=True)
    margins = compute_label_margins(labelled.join_views(images, weights), class_indices)
    return {image.key: margin for image, margin in zip(images, margins.tolist(), strict=True)}


def find_label_issues(session: LabellingSession) -> dict[str, str]:
    """Return the predicted class of each likely mislabelled example, by key.

    Labels that the user has changed or confirmed since the last fit are omitted.
    """
    predictions = session.predictions
    label_issues = predictions.label_issues if predictions else {}
    with session.lock:
        return {
            key: predicted_label
            for key, (label, predicted_label) in label_issues.items()
            if session.state.get_annotation(key) == Annotation("class", label)
            and session.confirmed_labels.get(key) != label
        }


def count_predictions(
    session: LabellingSession, excluded_keys: Collection[str]
) -> Counter[str | None]:
    """Return the number of images that are predicted as each class; None stands for unknown."""
    if not (predictions := session.predictions):
        return Counter()
    indices = predictions.find_scored_indices(excluded_keys).tolist()
    return Counter(predictions.outcomes[index] for index in indices)


def find_nearest_cards(session: LabellingSession, key: str) -> list[Card]:
    """Return the labelled images that are nearest to image `key`, by cosine similarity."""
    labelled = session.get_labelled_set()
    query_image = locate_image(key, "", session.pool, session.repository.saved_example_index)
    references = [image for image in labelled.images if image.key != key]
    if not (query_image and references):
        return []
    [indices], _ = find_nearest_neighbours(
        labelled.join_first_stage_views([query_image]),
        labelled.join_first_stage_views(references),
        min(_NEIGHBOUR_COUNT, len(references)),
    )
    return create_cards(session, [references[index].key for index in indices])
