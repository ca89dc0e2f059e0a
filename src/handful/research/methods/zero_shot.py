"""Relation Network for zero-shot learning (Sung et al., CVPR 2018; arXiv:1711.06025).

A class is described by attributes instead of examples. An attribute network maps them into the
space of frozen image features, and a relation module scores each class-query pair.

Departures from the paper:
- Attributes and features are standardised unless `standardise` is off. This reduces training from
  hundreds of thousands of steps to thousands.
- The relation module's first layer is applied to classes and queries separately, with the same
  result.
- Weight decay on the attribute network is a term of the loss, with the same gradient.

Shapes: E episodes, Q queries, N classes, A attributes, D features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.learner import Learner, Traits, compute_squared_error_loss
from handful.research.episodes.ops import compute_class_means
from handful.utils.errors import require


class ZeroShotRelation(Learner[Tensor]):
    """Classifies queries of `shape` (D,) from a support set of one attribute vector per class.

    Args:
        attributes: Number of attributes, A.
        attribute_hidden: Number of hidden units in the attribute network.
        relation_hidden: Number of hidden units in the relation module.
        weight_decay: L2 penalty on the attribute network only.
        standardise: Standardise the inputs with the statistics from `set_statistics`.

    Example:
        >>> model = ZeroShotRelation((64,), attributes=3)
        >>> classes = Support(torch.rand(1, 4, 3), torch.arange(4)[None], ways=4)
        >>> model.predict(model.adapt(classes), torch.rand(1, 10, 64)).shape
        torch.Size([1, 10, 4])
    """

    replayable = False  # The number of classes varies between batches.
    traits = Traits(needs_training=True, from_attributes=True)

    def __init__(
        self,
        shape: tuple[int, ...],
        attributes: int,
        *,
        attribute_hidden: int = 1200,
        relation_hidden: int = 1200,
        weight_decay: float = 1e-5,
        standardise: bool = True,
    ) -> None:
        super().__init__()
        require(attribute_hidden > 0, f"attribute_hidden must be positive, got {attribute_hidden}.")
        require(relation_hidden > 0, f"relation_hidden must be positive, got {relation_hidden}.")
        require(weight_decay >= 0, f"weight_decay must not be negative, got {weight_decay}.")
        self.describe = nn.Sequential(
            nn.Linear(attributes, attribute_hidden),
            nn.ReLU(),
            nn.Linear(attribute_hidden, shape[0]),
            nn.ReLU(),
        )
        self.compare = nn.Linear(2 * shape[0], relation_hidden)
        self.score = nn.Linear(relation_hidden, 1)
        # Most pairs are negative. Learning that prior from a zero bias can saturate the sigmoid.
        nn.init.constant_(self.score.bias, -3)
        self.weight_decay = weight_decay
        self.standardise = standardise
        self.attribute_scaler = _Scaler(attributes)
        self.feature_scaler = _Scaler(shape[0])

    def set_statistics(self, features: Tensor, attributes: Tensor) -> None:
        """Fit the scalers to training `features` [n, D] and their classes' `attributes` [N, A]."""
        if self.standardise:
            self.feature_scaler.fit(features)
            self.attribute_scaler.fit(attributes)

    def adapt(self, support: Support, /) -> Tensor:
        """Return one vector per class [E, N, D]."""
        return compute_class_means(
            self.describe(self.attribute_scaler(support.x)), support.y, support.ways
        )

    def predict(self, class_vectors: Tensor, queries: Tensor, /) -> Tensor:
        class_weights, query_weights = self.compare.weight.chunk(2, 1)
        pairs = F.linear(class_vectors, class_weights, self.compare.bias).unsqueeze(1)
        pairs = pairs + F.linear(self.feature_scaler(queries), query_weights).unsqueeze(2)
        return self.score(pairs.relu_()).squeeze(3)

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        logits = self.predict(self.adapt(episode.support), episode.queries)
        decay = sum(weights.square().sum() for weights in self.describe.parameters())
        return {
            "main": compute_squared_error_loss(logits, episode)["main"]
            + self.weight_decay / 2 * decay
        }


class _Scaler(nn.Module):
    """Standardises columns; the identity until it is fitted."""

    mean: Tensor
    gain: Tensor
    limit: Tensor

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(column_count))
        self.register_buffer("gain", torch.ones(column_count))
        self.register_buffer("limit", torch.tensor(torch.finfo(torch.float32).max))

    def fit(self, rows: Tensor) -> None:
        std, mean = torch.std_mean(rows, 0, correction=0)
        self.mean.copy_(mean)
        # Columns that are constant in training are zeroed. A nearly constant column can be far out
        # of range for a new class, so values are clipped to prevent it from dominating.
        self.gain.copy_(torch.where(rows.amax(0) > rows.amin(0), 1 / std, 0))
        self.limit.fill_(4)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.gain).clamp(-self.limit, self.limit)
