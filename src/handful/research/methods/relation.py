"""Relation Network (Sung et al., CVPR 2018; arXiv:1711.06025).

A small network scores the concatenation of a class's feature map and a query's. Its first
convolution is linear, so it is applied to classes and to queries separately and the results are
added, instead of convolving every concatenated pair.

Departures from the paper:
- Batch normalisation uses running statistics at test time, unless `transductive` is set.
- By default a class's map is its mean times the number of training shots. That equals the paper's
  sum on the paper's episodes, and also supports other or unequal shot counts.
- Convolutions have no bias, because the following normalisation would cancel it.

Shapes: E episodes, S support rows, Q queries, N classes, and maps [C, H, W].
"""

from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.learner import Learner, Traits, compute_squared_error_loss
from handful.research.episodes.modes import promote_to_float32, use_batch_statistics
from handful.research.episodes.ops import compute_class_means, compute_class_sums
from handful.research.networks.conv4 import ConvBlock, initialise_he_normal
from handful.research.networks.pair_blocks import normalise_pairs
from handful.utils.errors import require


class Relation(Learner[Tensor]):
    """A learned comparison of feature maps of `shape`. Logits are scores before the sigmoid.

    Args:
        hidden: Number of units in the penultimate layer.
        aggregate: How a class's maps are combined. `sum` ties the model to its training shots.
        transductive: Normalise with the statistics of each episode's images and pairs, as the
            published results do.

    Example:
        >>> from handful import Conv4Maps, Embedded, EpisodeSampler, LabelledSet, Schedule, train
        >>> data = LabelledSet.from_arrays(torch.rand(10, 1, 28, 28), list(range(5)) * 2)
        >>> model = Embedded(Conv4Maps(1), Relation((64, 5, 5)))
        >>> train(model, EpisodeSampler(data, queries=1), Schedule(steps=2)).finished
        True
    """

    traits = Traits(needs_training=True, on_maps=True, half_precision=True)
    training_shots: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        *,
        hidden: int = 8,
        aggregate: Literal["scaled-mean", "sum", "mean"] = "scaled-mean",
        transductive: bool = False,
    ) -> None:
        super().__init__(
            replace(self.traits, transductive=transductive, batch_statistics=transductive)
        )
        channels, side, _ = shape
        require(hidden > 0, f"hidden must be positive, got {hidden}.")
        require(
            side >= 4, f"Relation Net needs maps of 4 x 4 or more, got {side}. Increase data.size."
        )
        padding = 1 if side < 10 else 0  # As in the paper for Omniglot and for miniImageNet.
        self.first = ConvBlock(2 * channels, channels, padding)
        self.second = ConvBlock(channels, channels, padding)
        for _ in range(2):
            side = (side + 2 * padding - 2) // 2
        self.hidden = nn.Linear(channels * side**2, hidden)
        self.score = nn.Linear(hidden, 1)
        initialise_he_normal(self)
        for layer in (self.hidden, self.score):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.ones_(layer.bias)
        self.aggregate = aggregate
        self.register_buffer("training_shots", torch.tensor(1.0))

    def adapt(self, support: Support, /) -> Tensor:
        """Return one feature map per class [E, N, C, H, W]."""
        if self.training and support.labelled:
            self.training_shots.fill_(support.x.shape[1] / support.ways)
        reduce_classes = compute_class_sums if self.aggregate == "sum" else compute_class_means
        maps = reduce_classes(support.x.flatten(2), support.y, support.ways).unflatten(
            2, support.x.shape[2:]
        )
        return maps * self.training_shots if self.aggregate == "scaled-mean" else maps

    def predict(self, class_maps: Tensor, queries: Tensor, /) -> Tensor:
        if not self.traits.batch_statistics:
            return self._compute_logits(class_maps, queries)
        with use_batch_statistics(self):
            return torch.cat(list(map(self._compute_logits, class_maps.split(1), queries.split(1))))

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        return compute_squared_error_loss(
            self.predict(self.adapt(episode.support), episode.queries), episode
        )

    def compute_pair_features(self, class_maps: Tensor, queries: Tensor) -> Tensor:
        """Return the penultimate activations [E, Q, N, hidden] of every query-class pair."""
        class_filters, query_filters = self.first.conv.weight.chunk(2, 1)
        terms = (
            self._convolve_maps(class_maps, class_filters),
            self._convolve_maps(queries, query_filters),
        )
        maps = self.second(self.first.activate(normalise_pairs(*terms, self.first.norm)))
        pair_shape = (*queries.shape[:2], class_maps.shape[1])
        return self.hidden(maps.flatten(1)).relu().unflatten(0, pair_shape)

    def _convolve_maps(self, maps: Tensor, weight: Tensor) -> Tensor:
        """Convolve `maps` [E, n, C, H, W] with `weight`; return channels-last [E, n, H, W, C]."""
        flat = maps.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        convolved = F.conv2d(flat, weight, padding=self.first.conv.padding)
        return convolved.permute(0, 2, 3, 1).unflatten(0, maps.shape[:2])

    def _compute_logits(self, class_maps: Tensor, queries: Tensor) -> Tensor:
        features = promote_to_float32(self.compute_pair_features(class_maps, queries))
        return (features * self.score.weight[0]).sum(3) + self.score.bias
