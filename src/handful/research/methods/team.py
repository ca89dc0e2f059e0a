"""TEAM (Qiao, Shi, Li, Wang, Huang and Tian, ICCV 2019; arXiv:1910.02224).

Queries are compared with prototypes under a metric that is solved for each episode
(`EpisodicMetric`). The bidirectional similarity multiplies a softmax over classes by a softmax over
queries. The third component, task mixing, is `episodes.augment.TaskMixing`.

Departures from the paper, and details that it does not specify:
- The matrix Y is not always positive definite. Lambda is reduced in such episodes, and their
  fraction is reported as `guarded`.
- Each support is linked to its 3 nearest queries; the paper gives no number.
- The loss is cross-entropy on the logarithm of the bidirectional similarity.
- The bank of training prototypes is optional, and is refreshed at each validation.
- Unlabelled images (TEAM-semi) are added to the queries as neighbours and in the covariance.
- `scale` and `squared`, whose defaults have no effect.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from handful.research.episodes.episode import LabelledBatch, Support
from handful.research.episodes.learner import EpisodeMetrics, Learner, Traits
from handful.research.episodes.ops import (
    compute_class_means,
    compute_dataset_class_means,
    compute_safe_sqrt,
    compute_squared_distances,
)
from handful.research.networks.episodic_metric import EpisodicMetric
from handful.utils.errors import require


def compute_bidirectional_logits(distances: Tensor) -> Tensor:
    """Return log(softmax over classes * softmax over queries) of -`distances` [E, Q, N]."""
    return (-distances).log_softmax(2) + (-distances).log_softmax(1)


class Team(Learner[Support]):
    """Prototypes under an episodic metric. Transductive unless `metric` and `bisim` are False.

    The feature `shape` (D,) and the number of training `classes` are needed only for `bank`.

    Args:
        metric: Solve the episodic metric; otherwise distances are Euclidean.
        bisim: Use bidirectional similarity, which assumes approximately class-balanced queries.
        bank: Store the prototypes of the training classes as additional cannot-link constraints.
        scale: Multiplies the features. The metric is not scale-invariant, and has little effect on
            features of unit norm.
        squared: Use squared distances.
        neighbours, alpha, gamma, repulsion: See `EpisodicMetric`.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(Team(bisim=False), EpisodeSampler(data, ways=2), 10).accuracy
        1.0
    """

    bank: Tensor | None
    switches = dict.fromkeys(
        ("bank", "neighbours", "alpha", "gamma", "repulsion"), ("metric", True)
    )

    def __init__(
        self,
        shape: tuple[int, ...] | None = None,
        classes: int = 0,
        *,
        metric: bool = True,
        bisim: bool = True,
        bank: bool = False,
        scale: float = 1.0,
        squared: bool = False,
        neighbours: int = EpisodicMetric.neighbours,
        alpha: float = EpisodicMetric.alpha,
        gamma: float = EpisodicMetric.gamma,
        repulsion: float = EpisodicMetric.repulsion,
    ) -> None:
        super().__init__(
            Traits(transductive=metric or bisim, uses_unlabelled=metric, needs_training=bank)
        )
        require(not bank or classes > 0, "bank=true needs a run that was trained with it.")
        require(scale > 0, f"scale must be positive, got {scale}.")
        self.metric = EpisodicMetric(neighbours, alpha, gamma, repulsion) if metric else None
        self.bisim = bisim
        self.scale = scale
        self.squared = squared
        self.register_buffer("bank", torch.zeros(classes, *shape) if bank and shape else None)

    def refresh(self, rows: Iterable[LabelledBatch], /) -> None:
        if self.bank is not None:
            self.bank.copy_(compute_dataset_class_means(rows, self.bank))

    def adapt(self, support: Support, /) -> Support:
        """Return the scaled support set: the metric cannot be solved without the queries."""
        return support.map_inputs(lambda x: x * self.scale)

    def predict(self, support: Support, queries: Tensor, /) -> Tensor:
        return self.explain(support, queries)[0]

    def explain(self, support: Support, queries: Tensor, /) -> tuple[Tensor, EpisodeMetrics]:
        queries = queries * self.scale
        prototypes = compute_class_means(support.x, support.y, support.ways)
        notes = {}
        if self.metric:
            bank = None if self.bank is None else self.bank * self.scale
            distances, notes["guarded"] = self.metric.compute_squared_distances(
                support, queries, prototypes, bank
            )
        else:
            distances = compute_squared_distances(queries, prototypes)
        if not self.squared:
            distances = compute_safe_sqrt(distances)
        return compute_bidirectional_logits(distances) if self.bisim else -distances, notes
