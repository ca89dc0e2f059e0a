"""Feature Map Reconstruction Networks (Wertheimer, Tang and Hariharan, CVPR 2021; 2012.01506).

Each position of a query's feature map is reconstructed by ridge regression from all positions of a
class's examples. The query is assigned to the class with the smallest squared error.

The error depends only on second moments. With M those of a class, reconstruction multiplies a
feature vector by `gain * M (M + penalty / C)^-1`, and the mean error is the inner product of the
query's moments with the squared residual operator. No reconstruction is materialised, and class
sizes may differ.

Departures from the paper:
- The scale is parameterised by its logarithm.
- The orthogonality loss follows the reference code, which normalises all supports jointly to unit
  norm; the paper normalises each position.
- The recipes pretrain with a linear classifier, not by reconstruction from learned maps.

Shapes: E episodes, n images, Q queries, N classes, maps of C channels and H x W positions.
"""

import torch
from torch import Tensor

from handful.research.episodes.channel_pairs import compute_class_matrices, compute_matrix_products
from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.inverse import add_identity, invert_positive_definite
from handful.research.episodes.learner import Learner, Traits, compute_cross_entropy_loss
from handful.research.episodes.ops import compute_squared_norms
from handful.research.networks.learned_scale import LearnedScale
from handful.utils.errors import require


def compute_second_moments(maps: Tensor) -> Tensor:
    """Return the outer products [n, C, C] of `maps` [n, C, H, W], averaged over positions."""
    positions = maps.flatten(2)
    return positions @ (positions.mT / positions.shape[2])


class Frn(Learner[Tensor]):
    """Classification by reconstruction error. `penalty` and `scale` are learned from these values.

    Args:
        penalty: The paper's exp(alpha).
        scale: Multiplies the errors into logits.
        orthogonality: The weight of the loss that orthogonalises the features of different classes.

    Example:
        >>> from handful import Conv4Spatial, Embedded, EpisodeSampler, LabelledSet, Schedule, train
        >>> data = LabelledSet.from_arrays(torch.rand(10, 1, 28, 28), list(range(5)) * 2)
        >>> model = Embedded(Conv4Spatial(1), Frn())
        >>> train(model, EpisodeSampler(data, queries=1), Schedule(steps=2)).finished
        True
    """

    traits = Traits(needs_training=True, on_maps=True)

    def __init__(
        self, *, penalty: float = 1.0, scale: float = 1.0, orthogonality: float = 0.03
    ) -> None:
        super().__init__()
        require(orthogonality >= 0, f"orthogonality must not be negative, got {orthogonality}.")
        self.penalty = LearnedScale("penalty", penalty)
        self.scale = LearnedScale("scale", scale)
        self.gain = LearnedScale("gain", 1.0)
        self.orthogonality = orthogonality

    def adapt(self, support: Support, /) -> Tensor:
        """Return the matrices [E, N, C, C] that map a query's second moments to class logits."""
        return self._compute_score_matrices(compute_class_matrices(compute_second_moments, support))

    def predict(self, score_matrices: Tensor, queries: Tensor, /) -> Tensor:
        return compute_matrix_products(compute_second_moments, queries, score_matrices)

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        moments = compute_class_matrices(compute_second_moments, episode.support)
        loss = compute_cross_entropy_loss(
            self.predict(self._compute_score_matrices(moments), episode.queries), episode
        )["main"]
        # The inner product of two classes' moments sums the squared products of their features.
        entries = moments.flatten(2)
        total = moments.diagonal(dim1=2, dim2=3).sum((1, 2))
        pairs = (compute_squared_norms(entries.sum(1)) - compute_squared_norms(entries).sum(1)) / 2
        overlap = pairs / total.square().clamp_min(torch.finfo(total.dtype).tiny)
        return {"main": loss + self.orthogonality * overlap.mean()}

    def _compute_score_matrices(self, moments: Tensor) -> Tensor:
        penalty = self.penalty() / moments.shape[3]
        gain = self.gain()
        inverse = invert_positive_definite(add_identity(moments, penalty))
        residual = add_identity(gain * penalty * inverse, 1 - gain)
        return -self.scale() * (residual @ residual)
