"""Predictions for a batch of images, as columns and as rows.

Shapes: n images, N classes.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from handful.core.arrays import BoolArray, FloatArray, IndexArray, encode_one_hot
from handful.core.decision_rule import DecisionRule
from handful.encoders.features import Features, FeatureSource
from handful.utils.errors import InputError, UnreadableImage, format_indented_list, require

DEFAULT_COVERAGE = 0.9
PASS = "pass"
REJECT = "reject"

# The entries of `PredictionBatch.example_classes` that are not class indices.
NOT_AN_EXAMPLE = -1
NEGATIVE_EXAMPLE = -2


class Prediction(NamedTuple):
    """One row of a result file."""

    path: str | None
    label: Any
    confidence: float | None  # None with one class, or with a class that has only a name
    unknown: bool
    novelty: float
    candidates: list[Any]
    verdict: str | None = None  # PASS or REJECT; None if the model has no good class


type PredictionOrError = Prediction | UnreadableImage


def check_coverage(coverage: float) -> None:
    require(0 < coverage < 1, f"`coverage` must lie between 0 and 1, as in 0.9; got {coverage}.")


def get_image_path(image: object) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


@dataclass(frozen=True)
class PredictionBatch:
    """Columnar predictions, with one row for each input. Every front end reads one of these.

    Attributes:
        probabilities: [n, N]; NaN for an image that is unreadable, or whose features are not ready.
        prediction_sets: [n, N]; the classes that cannot be ruled out at the requested coverage.
        provisional: [n]; the row comes from an early stage, as a later stage's input is not ready.
        label_indices: [n]; the class that `rule` selects.
        example_classes: [n]; the image's class index if it is an example of the model, else
            NEGATIVE_EXAMPLE or NOT_AN_EXAMPLE.
        features: The source from which the rows were computed.
        errors: By row, why the image cannot be read.
        heat_maps: By row, the anomaly map, if the predictor scores patches.
        paths: Each input's path; empty if the inputs are not known as files.
    """

    rule: DecisionRule
    probabilities: FloatArray
    prediction_sets: BoolArray
    novelty: FloatArray
    unknown: BoolArray
    provisional: BoolArray
    label_indices: IndexArray
    example_classes: IndexArray
    features: FeatureSource
    errors: Mapping[int, str] = field(default_factory=dict)
    heat_maps: Mapping[int, Features] = field(default_factory=dict)
    paths: Sequence[str | None] = ()

    def __len__(self) -> int:
        return len(self.label_indices)

    @property
    def scored(self) -> BoolArray:
        return ~np.isnan(self.probabilities[:, 0])

    @property
    def confidences(self) -> FloatArray:
        """The probability of each row's label [n]."""
        return self.probabilities[np.arange(len(self)), self.label_indices]

    @property
    def rejected(self) -> BoolArray | None:
        """The verdicts [n]; None if the model has no good class."""
        if self.rule.good_index is None:
            return None
        return self.unknown | (self.label_indices != self.rule.good_index)

    def with_example_labels(self, example_classes: IndexArray) -> Self:
        """Give every example its own label, at probability 1 where the predictor disagrees."""
        is_labelled = (example_classes >= 0) & self.scored
        overridden = np.flatnonzero(is_labelled & (example_classes != self.label_indices))
        probabilities, prediction_sets = self.probabilities, self.prediction_sets
        if len(overridden):
            labels = encode_one_hot(example_classes[overridden], len(self.rule.classes), bool)
            probabilities, prediction_sets = probabilities.copy(), prediction_sets.copy()
            probabilities[overridden] = prediction_sets[overridden] = labels
        return replace(
            self,
            probabilities=probabilities,
            prediction_sets=prediction_sets,
            label_indices=np.where(is_labelled, example_classes, self.label_indices),
            unknown=(self.unknown & ~is_labelled) | (example_classes == NEGATIVE_EXAMPLE),
            example_classes=example_classes,
        )

    def list_errors(self) -> list[str]:
        return [self.errors[row] for row in sorted(self.errors)]

    def require_readable(self) -> None:
        if self.errors:
            raise InputError(f"Cannot read these images:{format_indented_list(self.list_errors())}")

    def to_predictions(self) -> dict[int, Prediction]:
        """Return the scored rows by row index, in order."""
        rows = np.flatnonzero(self.scored)
        candidates = self._list_candidates(rows)
        missing = [None] * len(rows)
        rejected = self.rejected
        columns = zip(
            [self.paths[row] for row in rows.tolist()] if self.paths else missing,
            [row_candidates[0] for row_candidates in candidates],
            self.confidences[rows].tolist() if self.rule.has_confidence else missing,
            self.unknown[rows].tolist(),
            self.novelty[rows].tolist(),
            candidates,
            missing if rejected is None else np.where(rejected[rows], REJECT, PASS).tolist(),
            strict=True,
        )
        return dict(zip(rows.tolist(), map(Prediction._make, columns), strict=True))

    def to_predictions_or_errors(self) -> list[PredictionOrError]:
        """Return one entry for each input, in order."""
        predictions = self.to_predictions()
        return [
            predictions[row] if row in predictions else UnreadableImage(self.errors[row])
            for row in range(len(self))
        ]

    def _list_candidates(self, rows: IndexArray) -> list[list[Any]]:
        """Return each row's label, followed by the rest of its prediction set in rank order."""
        classes = self.rule.classes.tolist()
        label_indices = self.label_indices[rows]
        candidates = [[classes[index]] for index in label_indices.tolist()]
        alternatives = self.prediction_sets[rows]
        alternatives[np.arange(len(rows)), label_indices] = False
        for position in np.flatnonzero(alternatives.any(1)).tolist():
            indices = np.flatnonzero(alternatives[position])
            weighted = self.probabilities[rows[position], indices] * self.rule.costs[indices]
            ranked = indices[(-weighted).argsort(kind="stable")]
            candidates[position] += [classes[index] for index in ranked.tolist()]
        return candidates
