"""Runs a predictor's forward pass on numpy arrays."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import numpy as np

from handful.core.arrays import (
    BoolArray,
    FloatArray,
    Tensor,
    ViewTensors,
    softmax,
    split_into_batches,
)
from handful.core.decision_rule import DecisionRule
from handful.core.forward import Cascade, ForwardOutputs, PatchScore, PatchScorer
from handful.core.predictions import DEFAULT_COVERAGE, NOT_AN_EXAMPLE, PredictionBatch
from handful.core.predictor import Predictor
from handful.encoders.features import FeatureSource, ViewWeights

_IMAGES_PER_BATCH = 1024


def run_predictor(
    predictor: Predictor,
    features: FeatureSource,
    patch_scores: Mapping[int, PatchScore] | None = None,
    coverage: float = DEFAULT_COVERAGE,
    costs: Mapping[object, float] | None = None,
) -> PredictionBatch:
    """Predict every row of `features` whose inputs are available. No row counts as an example.

    Args:
        patch_scores: By row, from the predictor's `patch_scorer`, if it has one.
        costs: The cost of missing a class, where it is not 1.
    """
    info = predictor.info
    patch_scores = patch_scores or {}
    context = ArrayContext(features, patch_scores, coverage)
    outputs = predictor.forward(context)
    is_scored = context.has_inputs
    is_scored[list(features.errors)] = False
    probabilities = np.where(is_scored[:, None], outputs.probabilities, np.nan)
    prediction_sets = outputs.prediction_sets
    if prediction_sets is None:
        prediction_sets = select_by_cumulative_probability(probabilities, coverage)
    rule = DecisionRule.from_costs(info.classes, costs or {}, info.good_class, info.has_confidence)
    return PredictionBatch(
        rule=rule,
        probabilities=probabilities,
        prediction_sets=prediction_sets,
        novelty=np.where(is_scored, outputs.novelty[:, 0], 0.0),
        unknown=is_scored & (outputs.unknown[:, 0] > 0),
        provisional=context.provisional,
        label_indices=rule.select_labels(probabilities),
        example_classes=np.full(len(features), NOT_AN_EXAMPLE),
        features=features,
        errors=dict(features.errors),
        heat_maps={row: score.heat_map for row, score in patch_scores.items()},
    )


def select_by_cumulative_probability(probabilities: FloatArray, coverage: float) -> BoolArray:
    """Return a mask of each row's most probable classes whose sum reaches `coverage`."""
    descending = -np.sort(-probabilities, axis=1)
    last_rank = (descending.cumsum(1)[:, :-1] < coverage).sum(1, keepdims=True)
    return probabilities >= np.take_along_axis(descending, last_rank, 1)


class ArrayContext:
    """A `ForwardContext` whose tensors have a row for every image, with NaN for missing inputs.

    Attributes:
        has_inputs: The rows for which every input requested so far is available. No further
            features are computed for the others.
        provisional: The rows for which a cascade could not run its next stage.
    """

    def __init__(
        self, features: FeatureSource, patch_scores: Mapping[int, PatchScore], coverage: float
    ) -> None:
        self._features = features
        self._patch_scores = patch_scores
        self._coverage = coverage
        self.has_inputs = np.ones(len(features), bool)
        self.provisional = np.zeros(len(features), bool)

    @property
    def xp(self) -> ModuleType:
        return np

    def map_views(self, names: ViewWeights, function: Callable[[ViewTensors], Tensor]) -> Tensor:
        column = self._allocate_columns(1)
        features, rows = self._features.fetch_views(names, np.flatnonzero(self.has_inputs))
        if len(rows):
            column[rows] = function(features.views)
        return self._exclude_missing_rows(column)

    def get_patch_scores(self, scorer: PatchScorer) -> Tensor:
        column = self._allocate_columns(1)
        column[list(self._patch_scores), 0] = [patch.score for patch in self._patch_scores.values()]
        return self._exclude_missing_rows(column)

    def run_cascades(self, cascades: Sequence[Cascade]) -> list[ForwardOutputs]:
        return [self._run_cascade(cascade) for cascade in cascades]

    def _run_cascade(self, cascade: Cascade) -> ForwardOutputs:
        probabilities = self._allocate_columns(cascade[0].class_count)
        prediction_sets = np.zeros(probabilities.shape, bool)
        novelty = self._allocate_columns(1)
        unknown = np.zeros_like(novelty)
        is_pending = np.zeros(len(self._features), bool)
        rows = np.flatnonzero(self.has_inputs)
        for stage in cascade:
            if not len(rows):
                break
            features, rows = self._features.fetch_views(stage.required_views, rows)
            batch_size = max(len(rows), 1) if stage.needs_all_rows else _IMAGES_PER_BATCH
            for batch in split_into_batches(len(rows), batch_size):
                batch_rows = rows[batch]
                scores = stage.compute_scores(np, features[batch].views)
                outputs = scores.to_outputs(np, stage.novelty_threshold)
                probabilities[batch_rows] = outputs.probabilities
                novelty[batch_rows] = outputs.novelty
                unknown[batch_rows] = outputs.unknown
                prediction_sets[batch_rows] = stage.compute_prediction_sets(
                    outputs.probabilities
                    if scores.set_logits is None
                    else softmax(scores.set_logits),
                    self._coverage,
                )
                exit_margin = scores.exit_margin
                is_pending[batch_rows] = exit_margin is not None and exit_margin[:, 0] <= 0
            rows = rows[is_pending[rows]]
        self.provisional |= is_pending
        self._exclude_missing_rows(probabilities)
        return ForwardOutputs(probabilities, novelty, unknown, prediction_sets)

    def _allocate_columns(self, column_count: int) -> FloatArray:
        return np.full((len(self._features), column_count), np.nan)

    def _exclude_missing_rows(self, columns: FloatArray) -> FloatArray:
        self.has_inputs &= ~np.isnan(columns[:, 0])
        return columns
