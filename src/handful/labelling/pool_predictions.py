"""A model's predictions for the image pool. They all come from `Model.predict`."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from handful.anomaly.patch_cache import PatchCache
from handful.classification.accuracy_estimation import AccuracyEstimate
from handful.core.arrays import BoolArray, FloatArray, IndexArray
from handful.core.forward import PatchScore
from handful.core.predictions import Prediction, PredictionBatch
from handful.labelling.labelled_set import LabelSnapshot
from handful.labelling.pool import ImagePool, PoolSubset
from handful.model import Model
from handful.pipeline.statistics import PredictionStatistics
from handful.utils.errors import UnreadableImage
from handful.utils.hardware import get_core_count

# A second class is offered if its probability is at least this fraction of the label's.
_MIN_ALTERNATIVE_ODDS = 0.1


@dataclass(frozen=True)
class PoolPredictions:
    """The predictions for every distinct image that was encoded at one moment.

    Attributes:
        labelled: The labels to which `model` was fitted.
        keys, rows: For each index of `batch`, the image's key and its row in the pool.
        provisional: The prediction may change once the image's remaining inputs are computed.
        heat_versions: By index, a number that changes whenever the image's heat map does.
    """

    model: Model
    labelled: LabelSnapshot
    keys: list[str]
    rows: IndexArray
    batch: PredictionBatch
    provisional: BoolArray
    heat_versions: Mapping[int, int]

    @cached_property
    def index_by_key(self) -> Mapping[str, int]:
        return {key: index for index, key in enumerate(self.keys)}

    @cached_property
    def by_index(self) -> Mapping[int, Prediction]:
        """The predictions of the scored images, by index."""
        return self.batch.to_predictions()

    @cached_property
    def classes(self) -> list[str]:
        return [str(name) for name in self.model.classes.tolist()]

    @cached_property
    def outcomes(self) -> list[str | None]:
        """By index, the predicted class; None for an unknown image."""
        pairs = zip(self.batch.label_indices.tolist(), self.batch.unknown.tolist(), strict=True)
        return [None if unknown else self.classes[index] for index, unknown in pairs]

    @cached_property
    def label_issues(self) -> Mapping[str, tuple[str, str]]:
        """By key, the label and the predicted class of each example that may be mislabelled."""
        examples = self.model.examples
        keys = dict(zip(examples.names, examples.digests, strict=True))
        return {
            keys[issue.example]: (str(issue.label), str(issue.looks_like))
            for issue in self.model.report.suspects
        }

    @cached_property
    def accuracy_estimate(self) -> AccuracyEstimate | None:
        """The estimated number of correct labels, counting the user's labels as correct."""
        labelled = self.labelled
        labelled_keys = {image.key for image in (*labelled.examples, *labelled.negatives)}
        indices = self.find_scored_indices(excluded_keys=labelled_keys)
        statistics = PredictionStatistics(self.model)
        statistics.add_predictions(self.by_index[index] for index in indices.tolist())
        estimate = statistics.estimate_accuracy()
        # Images that are not scored yet are assumed to be as accurate as the others.
        labelled_count = len(labelled_keys & self.index_by_key.keys())
        scored_fraction = len(indices) / max(1, len(self.keys) - labelled_count)
        weight = round(labelled_count * scored_fraction)
        return estimate.add_verified_labels(weight) if estimate else None

    def precompute_summaries(self) -> None:
        """Fill the cached properties, so that no request has to."""
        _ = self.accuracy_estimate, self.outcomes, self.label_issues

    def find_scored_indices(self, excluded_keys: Collection[str]) -> IndexArray:
        is_included = np.array([key not in excluded_keys for key in self.keys], bool)
        return np.flatnonzero(is_included & self.batch.scored)

    def compute_certainty(self) -> FloatArray:
        return self.model.predictor.compute_certainty(self.batch)

    def list_suggested_labels(self, index: int) -> list[str]:
        """Return the predicted label, and the next most probable class if it is close."""
        probabilities = self.batch.probabilities[index]
        label_index = self.batch.label_indices[index]
        threshold = _MIN_ALTERNATIVE_ODDS * probabilities[label_index]
        ranked = (-probabilities).argsort(kind="stable")[:2].tolist()
        alternatives = [
            class_index
            for class_index in ranked
            if class_index != label_index and probabilities[class_index] >= threshold
        ]
        return [self.classes[class_index] for class_index in (label_index, *alternatives[:1])]


class _VersionedScore(NamedTuple):
    bank_version: int
    score: PatchScore


class PoolPredictor:
    """Supplies `Model.predict` with the pool's features and patch scores. It is thread-safe.

    A new good example invalidates every patch score. An outdated score stays in use, as
    provisional, until `update_patch_scores` replaces it.

    Attributes:
        update_count: Increases whenever an image's patches are scored.
    """

    def __init__(self, pool: ImagePool) -> None:
        self._pool = pool
        self._patch_cache = PatchCache()
        self._lock = threading.Lock()
        self._scores_by_row: dict[int, _VersionedScore] = {}
        self._scorer_version: object = None
        # Increases whenever `_scorer_version` changes.
        self._bank_version = 0
        self._priority_keys: Sequence[str] = ()
        self._is_stopping = False
        self.update_count = 0

    def stop(self) -> None:
        """Make `update_patch_scores` return after its current batch."""
        self._is_stopping = True

    def close(self) -> None:
        with self._lock:
            self._patch_cache.close()

    def get_patch_score(self, key: str) -> PatchScore | None:
        entry = self._scores_by_row.get(self._pool.get_encoded_rows().get(key, -1))
        return entry.score if entry else None

    def prioritize_images(self, keys: Sequence[str]) -> None:
        """Make `update_patch_scores` start with the images `keys`, which are on screen."""
        self._priority_keys = keys

    def find_outdated_rows(self, model: Model) -> list[int]:
        """Return the rows that need a patch score for `model`; those that have none come first."""
        if not (scorer := model.predictor.patch_scorer):
            return []
        pool = self._pool
        scores = self._scores_by_row
        version = self._bank_version if scorer.score_version is self._scorer_version else None
        rows = [row for row in pool.get_encoded_rows().values() if row not in pool.errors]
        unscored = [row for row in rows if row not in scores]
        outdated = [row for row in rows if row in scores and scores[row].bank_version != version]
        return unscored + outdated

    def update_patch_scores(self, model: Model, timeout: float) -> None:
        """Score outdated rows in batches, until none remains or `timeout` seconds have elapsed."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not self._is_stopping:
            if not (rows := self.find_outdated_rows(model)):
                return
            self._score_rows(model, self._sort_by_priority(rows)[: get_core_count()])

    def predict(
        self, model: Model, labelled: LabelSnapshot, *, wait: bool = False
    ) -> PoolPredictions:
        """Predict the pool. With `wait`, first compute every missing input."""
        encoded_rows = self._pool.get_encoded_rows()
        rows = np.array(list(encoded_rows.values()), np.intp)
        outdated_rows = self.find_outdated_rows(model)
        if wait:
            self._score_rows(model, outdated_rows)
            outdated_rows = []
        scores = self._scores_by_row if model.predictor.patch_scorer else {}
        entries = {index: scores[row] for index, row in enumerate(rows.tolist()) if row in scores}
        patch_scores = {index: entry.score for index, entry in entries.items()}
        batch = model.predict(PoolSubset(self._pool, rows, wait=wait), patch_scores)
        provisional = batch.provisional | np.isin(rows, outdated_rows)
        versions = {index: entry.bank_version for index, entry in entries.items()}
        keys = list(encoded_rows)
        return PoolPredictions(model, labelled, keys, rows, batch, provisional, versions)

    def _sort_by_priority(self, rows: list[int]) -> list[int]:
        encoded_rows = self._pool.get_encoded_rows()
        priority_rows = {encoded_rows.get(key) for key in self._priority_keys}
        return sorted(rows, key=lambda row: row not in priority_rows)

    def _score_rows(self, model: Model, rows: Sequence[int]) -> None:
        scorer = model.predictor.patch_scorer
        if not (scorer and rows):
            return
        with self._lock:
            if scorer.score_version is not self._scorer_version:
                self._scorer_version = scorer.score_version
                self._bank_version += 1
            paths = [self._pool.paths[row] for row in rows]
            results = scorer.compute_patch_scores(paths, self._patch_cache.load_patches)
            for row, result in zip(rows, results, strict=True):
                if isinstance(result, UnreadableImage):
                    self._pool.record_read_error(row, str(result))
                else:
                    self._scores_by_row[row] = _VersionedScore(self._bank_version, result)
                self.update_count += 1
