"""Kernel ridge regression with a metric fitted to the support set; see `heads.solvers.kernel`."""

import torch
from torch import Tensor

from handful.heads.solvers import kernel
from handful.heads.solvers.ridge import check_ridge_options
from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner
from handful.research.episodes.ops import encode_one_hot


class KernelRidge(Learner[kernel.KernelSolution]):
    """The default classifier, on batches of episodes.

    Args:
        penalty: Added to the kernel's diagonal.
        scale: Multiplies the scores into logits. It affects confidence, not the argmax.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(KernelRidge(penalty=0.1), EpisodeSampler(data, ways=2, shots=3), 10).accuracy
        1.0
    """

    replayable = False  # The solver synchronises with the device.

    def __init__(self, *, penalty: float = kernel.PENALTY, scale: float = kernel.SCALE) -> None:
        super().__init__()
        check_ridge_options(penalty, scale)
        self.penalty = penalty
        self.scale = scale

    def adapt(self, support: Support, /) -> kernel.KernelSolution:
        labels = encode_one_hot(support.y, support.ways, support.x)
        metric = kernel.fit_metric(torch, support.x, labels)
        return kernel.fit_kernel(torch, metric, support.x, labels, self.penalty)

    def predict(self, fitted: kernel.KernelSolution, queries: Tensor, /) -> Tensor:
        similarities = kernel.compute_similarities(torch, fitted, queries)
        return kernel.compute_kernel_logits(fitted, similarities, self.scale)
