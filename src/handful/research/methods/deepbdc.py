"""Meta DeepBDC (Xie, Long, Lv, Wang and Li, CVPR 2022; arXiv:2204.04567).

An image is represented by the double-centred matrix of distances between the channels of its
feature map. The inner product of two such matrices is a Brownian distance covariance. A prototype
is the mean matrix of a class's examples, and the upper triangles are compared.

Departures from the paper:
- `similarity` is an option. The reference code uses `product` for one shot and `distance` for more,
  and trains a model for each.
- The channel reduction layer has no batch normalisation.
- The recipes pretrain with a linear classifier on the feature maps, not on these matrices.

Shapes: E episodes, n images, Q queries, N classes, maps of C channels and H x W positions.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from handful.research.episodes.channel_pairs import compute_class_matrices, compute_matrix_products
from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.episodes.ops import compute_squared_norms
from handful.research.networks.learned_scale import LearnedScale
from handful.utils.errors import require

_SQRT_EPSILON = 1e-5


def double_centre(matrices: Tensor) -> Tensor:
    """Subtract the row means and the column means of `matrices` [..., C, C]."""
    matrices = matrices - matrices.mean(-1, keepdim=True)
    return matrices - matrices.mean(-2, keepdim=True)


class DeepBdc(Learner[tuple[Tensor, Tensor]]):
    """Prototypes of Brownian distance covariance matrices, from feature maps of `shape` (C, H, W).

    Args:
        similarity: The negative squared `distance`, or the inner `product`.
        scale: Initial value of the learned logit scale.
        channels: Reduce the maps to this many channels with a 1 x 1 convolution; 0 disables this.

    Example:
        >>> from handful import Conv4Spatial, Embedded, EpisodeSampler, LabelledSet, Schedule, train
        >>> data = LabelledSet.from_arrays(torch.rand(10, 1, 28, 28), list(range(5)) * 2)
        >>> model = Embedded(Conv4Spatial(1), DeepBdc((64, 3, 3)))
        >>> train(model, EpisodeSampler(data, queries=1), Schedule(steps=2)).finished
        True
    """

    traits = Traits(needs_training=True, on_maps=True)

    def __init__(
        self,
        shape: tuple[int, ...],
        *,
        similarity: Literal["distance", "product"] = "distance",
        scale: float = 1.0,
        channels: int = 0,
    ) -> None:
        super().__init__()
        require(channels >= 0, f"channels must not be negative, got {channels}.")
        self.similarity = similarity
        self.scale = LearnedScale("scale", scale)
        self.reduce: nn.Module = nn.Identity()
        if channels:
            self.reduce = nn.Sequential(nn.Conv2d(shape[0], channels, 1), nn.ReLU())

    def compute_channel_distances(self, maps: Tensor) -> Tensor:
        """Return the pairwise channel distances [n, C, C] of `maps` [n, C, H, W]."""
        x = self.reduce(maps).flatten(2)
        x = x * (self.scale() / (2 * x.shape[2])).sqrt()
        # Two extra columns add the squared norms inside the product, saving passes over the result.
        norms = x.square().sum(2, keepdim=True)
        ones = torch.ones_like(norms)
        left = torch.cat([x, norms, ones], 2)
        right = torch.cat([-2 * x, ones, norms], 2)
        return ((left @ right.mT).relu() + _SQRT_EPSILON).sqrt()

    def adapt(self, support: Support, /) -> tuple[Tensor, Tensor]:
        """Return the weights [E, N, C, C] and bias [E, 1, N] to apply to a query's distances."""
        prototypes = double_centre(
            compute_class_matrices(self.compute_channel_distances, support)
        ).triu()
        # Double centring is self-adjoint, so applying it to the weights replaces applying it to
        # every query.
        weights = double_centre(prototypes)
        norms = compute_squared_norms(prototypes.flatten(2))[:, None]
        if self.similarity == "product":
            return weights, torch.zeros_like(norms)
        return 2 * weights, -norms  # The query's norm is omitted: it is equal for all classes.

    def predict(self, state: tuple[Tensor, Tensor], queries: Tensor, /) -> Tensor:
        weights, bias = state
        return compute_matrix_products(self.compute_channel_distances, queries, weights) + bias
