"""Siamese networks (Koch, Zemel and Salakhutdinov, 2015).

Two images have the same class with probability sigmoid(a . |f(x1) - f(x2)| + b).

Departures from the paper:
- Any backbone replaces the paper's large one, whose features end in a sigmoid.
- The score has a bias.
- Training uses all query-support pairs of an episode, with equal total weight on positive and
  negative pairs.
- With several shots, a class's score is the mean logit of its supports.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.episodes.ops import compute_class_means


class Siamese(Learner[Support]):
    """A learned weighting of the L1 distance between features of `shape` (D,).

    Example:
        >>> from handful import Conv4, Embedded, EpisodeSampler, LabelledSet, Schedule, train
        >>> data = LabelledSet.from_arrays(torch.rand(10, 1, 28, 28), list(range(5)) * 2)
        >>> model = Embedded(Conv4(1), Siamese((64,)))
        >>> train(model, EpisodeSampler(data, queries=1), Schedule(steps=2)).finished
        True
    """

    traits = Traits(needs_training=True)

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        # Initially negative, so that a smaller distance gives a higher score.
        self.weights = nn.Parameter(torch.full(shape, -(shape[0] ** -0.5)))
        self.bias = nn.Parameter(torch.tensor(shape[0] ** 0.5 / 3))

    def compute_pair_logits(self, first: Tensor, second: Tensor) -> Tensor:
        """Return same-class logits [E, A, B] for `first` [E, A, D] and `second` [E, B, D]."""
        return (first.unsqueeze(2) - second.unsqueeze(1)).abs() @ self.weights + self.bias

    def adapt(self, support: Support, /) -> Support:
        return support

    def predict(self, support: Support, queries: Tensor, /) -> Tensor:
        return compute_class_means(
            self.compute_pair_logits(support.x, queries), support.y, support.ways
        ).mT

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        logits = self.compute_pair_logits(episode.support.x, episode.queries)
        is_match = (episode.support.y.unsqueeze(2) == episode.targets.unsqueeze(1)).to(logits.dtype)
        weights = (is_match / is_match.sum() + (1 - is_match) / (1 - is_match).sum()) / 2
        return {
            "main": F.binary_cross_entropy_with_logits(logits, is_match, weights, reduction="sum")
        }
