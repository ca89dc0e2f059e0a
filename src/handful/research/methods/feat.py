"""FEAT (Ye, Hu, Zhan and Sha, CVPR 2020; arXiv:1812.03664).

The class means pass through one self-attention layer, which conditions each on the task's other
classes. A query is assigned to the nearest adapted prototype. In training, a contrastive loss
applies the same layer to the supports and queries of each class, and classifies every image against
the resulting class means.

Departure from the paper: the attention's output layer is initialised to zero, so training starts
from the unperturbed class means.

Shapes: E episodes, n rows, Q queries, N classes, D features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.learner import Learner, Traits, compute_cross_entropy_loss
from handful.research.episodes.ops import compute_class_means, compute_distance_logits
from handful.utils.errors import require

_ATTENTION_DROPOUT = 0.1


class Feat(Learner[Tensor]):
    """Prototypes of features of `shape` (D,), adapted by a transformer layer with one head.

    Args:
        temperature: Divides the squared distances.
        contrast: The weight of the contrastive loss: the paper's lambda.
        contrast_temperature: Divides the squared distances in that loss.
        dropout: The dropout rate on the attention output.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, Schedule, train
        >>> data = LabelledSet.from_arrays(torch.rand(20, 16), list(range(5)) * 4)
        >>> train(Feat((16,)), EpisodeSampler(data, queries=3), Schedule(steps=2)).finished
        True
    """

    traits = Traits(needs_training=True)

    def __init__(
        self,
        shape: tuple[int, ...],
        *,
        temperature: float = 64.0,
        contrast: float = 0.1,
        contrast_temperature: float = 64.0,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        require(temperature > 0, f"temperature must be positive, got {temperature}.")
        require(
            contrast_temperature > 0,
            f"contrast_temperature must be positive, got {contrast_temperature}.",
        )
        require(contrast >= 0, f"contrast must not be negative, got {contrast}.")
        require(0 <= dropout < 1, f"dropout must be from 0 to below 1, got {dropout}.")
        self.temperature = temperature
        self.contrast_temperature = contrast_temperature
        self.contrast = contrast
        [width] = shape
        self.queries_keys_values = nn.Linear(width, 3 * width, bias=False)
        self.output = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.queries_keys_values.weight, std=width**-0.5)
        for weights in self.output.parameters():
            nn.init.zeros_(weights)

    def transform(self, rows: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Apply self-attention to `rows` [E, n, D], restricted by `attention_mask` [E, n, n]."""
        dropout = _ATTENTION_DROPOUT if self.training else 0.0
        queries, keys, values = self.queries_keys_values(rows).chunk(3, 2)
        attended = F.scaled_dot_product_attention(queries, keys, values, attention_mask, dropout)
        return self.norm(rows + self.dropout(self.output(attended)))

    def adapt(self, support: Support, /) -> Tensor:
        """Return the adapted prototypes [E, N, D]."""
        return self.transform(compute_class_means(support.x, support.y, support.ways))

    def predict(self, prototypes: Tensor, queries: Tensor, /) -> Tensor:
        return compute_distance_logits(queries, prototypes, 1 / self.temperature)

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        support = episode.support
        loss = compute_cross_entropy_loss(
            self.predict(self.adapt(support), episode.queries), episode
        )["main"]
        if not self.contrast:
            return {"main": loss}
        rows = torch.cat([support.x, episode.queries], 1)
        labels = torch.cat([support.y, episode.targets], 1)
        within_class = self.transform(rows, labels.unsqueeze(1) == labels.unsqueeze(2))
        centres = compute_class_means(within_class, labels, support.ways)
        logits = compute_distance_logits(rows, centres, 1 / self.contrast_temperature).flatten(0, 1)
        return {"main": loss + self.contrast * F.cross_entropy(logits, labels.flatten())}
