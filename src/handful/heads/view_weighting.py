"""Estimates each view's weight by stacking its leave-one-out predictions of the examples.

The weights minimize the squared error of the blended predictions, regularized towards the prior.
With one example per class there are no leave-one-out predictions, and the prior applies.
"""

import numpy as np

from handful.core.arrays import (
    FloatArray,
    IndexArray,
    encode_one_hot,
    normalize_features,
    sample_per_class,
)
from handful.core.head import TrainingSet
from handful.encoders.features import Features, ViewWeights
from handful.heads.solvers.kernel import CENTERING, PENALTY, SHARPNESS

# The strength of the regularization towards the prior. Chosen with benchmarks/tune_view_weights.py.
PRIOR_STRENGTH = 1.0
_MAX_ROWS = 400
_MIN_ROWS_PER_CLASS = 5


class ViewWeightEstimator:
    """Caches each view's leave-one-out predictions, so that several cascade stages share them."""

    def __init__(self, training_set: TrainingSet) -> None:
        distinct_rows = training_set.distinct_rows
        self._views = training_set.features.views
        self._rows = distinct_rows[_sample_rows(training_set.class_indices[distinct_rows])]
        class_indices = np.unique(training_set.class_indices[self._rows], return_inverse=True)[1]
        class_sizes = np.bincount(class_indices)[class_indices, None]
        ways = int(class_indices.max()) + 1
        self._sample_weights = len(class_indices) / ways / class_sizes
        # Classes count equally, but a class's only example cannot be predicted.
        self._residual_weights = np.sqrt(self._sample_weights) * (class_sizes > 1)
        self._targets = encode_one_hot(class_indices, ways) - 1 / ways
        self._predictions: dict[str, FloatArray] = {}

    def estimate_weights(self, prior: ViewWeights) -> ViewWeights:
        """Return weights that sum to 1, without the views whose weight is 0."""
        weights = np.array(list(prior.values())) / sum(prior.values())
        if len(prior) > 1 and self._residual_weights.any():
            predictions = np.stack([self._get_predictions(view) for view in prior])
            targets = (self._targets * self._residual_weights).ravel()
            weights = _solve_nonnegative_weights(predictions, targets, weights)
        pairs = zip(prior, weights.tolist(), strict=True)
        return {view: weight for view, weight in pairs if weight > 0}

    def _get_predictions(self, view: str) -> FloatArray:
        if view not in self._predictions:
            predictions = self._predict_leave_one_out(self._views[view][self._rows])
            self._predictions[view] = (predictions * self._residual_weights).ravel()
        return self._predictions[view]

    def _predict_leave_one_out(self, features: Features) -> FloatArray:
        """Predict in closed form, without the head's metric, which has seen every example."""
        vectors = normalize_features(features, np.float32)
        mean = np.average(vectors, 0, self._sample_weights[:, 0])
        vectors = normalize_features(vectors - CENTERING * mean, np.float32)
        gram = np.exp(SHARPNESS * (vectors @ vectors.T - 1))
        inverse = np.linalg.inv(gram + PENALTY * np.eye(len(vectors)))
        row_sums = inverse.sum(1)
        inverse -= np.outer(row_sums, row_sums) / row_sums.sum()  # Accounts for the intercept.
        return self._targets - inverse @ self._targets / inverse.diagonal()[:, None]


def _sample_rows(class_indices: IndexArray) -> IndexArray:
    """Sample at most `_MAX_ROWS` rows: with many classes, several rows of the largest ones."""
    class_sizes = np.bincount(class_indices)
    quota = max(_MIN_ROWS_PER_CLASS, _MAX_ROWS // len(class_sizes))
    sample_sizes = class_sizes.clip(max=quota)
    largest_first = np.argsort(-sample_sizes, kind="stable")
    classes = largest_first[sample_sizes[largest_first].cumsum() <= _MAX_ROWS]
    return np.flatnonzero(np.isin(class_indices, classes) & sample_per_class(class_indices, quota))


def _solve_nonnegative_weights(
    predictions: FloatArray, targets: FloatArray, prior: FloatArray
) -> FloatArray:
    """Approximate the w >= 0 that minimizes |targets - w @ predictions|^2 plus the prior term."""
    system = predictions @ predictions.T + np.diag(PRIOR_STRENGTH / prior)
    right_side = predictions @ targets + PRIOR_STRENGTH
    is_active = np.ones(len(prior), bool)
    while is_active.any():  # Drop the most negative view until none is negative.
        weights = np.zeros(len(prior))
        active_system = system[np.ix_(is_active, is_active)]
        weights[is_active] = np.linalg.solve(active_system, right_side[is_active])
        if weights.min() >= 0 and weights.any():
            return weights / weights.sum()
        is_active[np.where(is_active, weights, np.inf).argmin()] = False
    return prior
