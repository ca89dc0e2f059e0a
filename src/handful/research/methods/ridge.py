"""Ridge regression from L2-normalised features onto one-hot labels.

Unlike prototypes, it down-weights the directions of within-class variance. Rows have
class-balancing weights, and the intercept is corrected for the remaining bias towards large classes
on new images.
"""

import torch
from torch import Tensor

from handful.heads.solvers.ridge import (
    PENALTY,
    SCALE,
    RidgeSolution,
    check_ridge_options,
    compute_ridge_logits,
    fit_ridge,
)
from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner
from handful.research.episodes.ops import encode_one_hot


class Ridge(Learner[RidgeSolution]):
    """A linear classifier in closed form.

    Args:
        penalty: The weight of the squared norm of the coefficients.
        scale: Multiplies the scores into logits. It affects confidence, not the argmax.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(Ridge(penalty=0.1), EpisodeSampler(data, ways=2, shots=2), 10).accuracy
        1.0
    """

    replayable = False  # The solver synchronises with the device.

    def __init__(self, *, penalty: float = PENALTY, scale: float = SCALE) -> None:
        super().__init__()
        check_ridge_options(penalty, scale)
        self.penalty = penalty
        self.scale = scale

    def adapt(self, support: Support, /) -> RidgeSolution:
        labels = encode_one_hot(support.y, support.ways, support.x)
        return fit_ridge(torch, support.x, labels, self.penalty)

    def predict(self, fitted: RidgeSolution, queries: Tensor, /) -> Tensor:
        return compute_ridge_logits(torch, fitted, queries, self.scale)
