"""The novelty score for out-of-distribution detection: how unlike the examples an image is."""

from types import ModuleType

import numpy as np

from handful.core.arrays import PER_ROW, Tensor, ViewTensors, l2_normalize
from handful.encoders.presets import get_view_traits
from handful.heads.kernel_ridge import FittedKernelRidge, ScoresByView
from handful.heads.solvers import kernel
from handful.heads.view_regressor import ViewRegressor, ViewScores

# Below this cosine to the examples' mean, an image is from another domain.
_UNRELATED_COSINE = 0.1


def compute_logits_and_novelty(
    xp: ModuleType, reference: FittedKernelRidge, views: ViewTensors
) -> tuple[Tensor, Tensor]:
    """Return the logits [n, N] of `reference`, and the novelty [n, 1] from the same kernels.

    The novelty is about 0 for an example and 1 for an unrelated image.
    """

    def reduce_scores(scores: ScoresByView) -> tuple[Tensor, Tensor]:
        novelty = sum(
            weight
            / get_view_traits(view).unrelated_novelty
            * _compute_view_novelty(xp, reference.regressors[view], scores[view])
            for view, weight in reference.weights.items()
        )
        return reference.blend_scores(scores), novelty

    logits, novelty = reference.map_view_scores(xp, views, reduce_scores)
    return logits, novelty


def _compute_view_novelty(xp: ModuleType, regressor: ViewRegressor, scores: ViewScores) -> Tensor:
    """Combine the similarity to the best class's examples with that to the nearest prototype.

    The novelty rises further for an image that is nearly orthogonal to the examples' mean.
    """
    solution = regressor.solution
    class_scores = kernel.remove_intercept(solution, scores.similarities, scores.scores)
    example_similarity = xp.amax(class_scores, **PER_ROW)
    prototype_similarity = xp.amax(scores.normalized @ regressor.prototypes.T, **PER_ROW)
    mean_similarity = scores.normalized @ l2_normalize(np, solution.origin).T
    domain_penalty = (_UNRELATED_COSINE - mean_similarity).clip(min=0)
    return 1 - (example_similarity + prototype_similarity) / 2 + domain_penalty
