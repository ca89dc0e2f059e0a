"""SimpleShot (Wang, Chao, Weinberger and van der Maaten, 2019; arXiv:1911.04623).

Subtract a mean feature, normalise, and take the nearest class mean.
Departure from the paper: without training classes, the mean is that of the class means.

Shapes: E episodes, Q queries, N classes, D features.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from handful.research.episodes.episode import LabelledBatch, Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.episodes.ops import (
    compute_squared_norms,
    compute_weighted_class_sums,
    count_class_rows,
)
from handful.utils.errors import require


class SimpleShot(Learner[tuple[Tensor, Tensor]]):
    """Nearest class mean of centred, normalised features. Only `base_mean` needs `shape` (D,).

    Args:
        base_mean: Subtract the training set's mean, as the paper does. Needs training.
        cosine: Normalise the class means too, as easyfsl does.
        scale: Multiplies the logits. It affects confidence, not the argmax.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(SimpleShot(cosine=True), EpisodeSampler(data, ways=2), 10).accuracy
        1.0
    """

    mean: Tensor | None

    def __init__(
        self,
        shape: tuple[int, ...] | None = None,
        *,
        base_mean: bool = False,
        cosine: bool = False,
        scale: float = 10.0,
    ) -> None:
        super().__init__(Traits(needs_training=base_mean))
        require(
            not base_mean or bool(shape), "base_mean=true needs a run that was trained with it."
        )
        require(scale > 0, f"scale must be positive, got {scale}.")
        self.cosine = cosine
        self.scale = scale
        self.register_buffer("mean", torch.zeros(shape) if base_mean and shape else None)

    def refresh(self, rows: Iterable[LabelledBatch], /) -> None:
        if self.mean is not None:
            sums, counts = zip(*((batch.x.sum(0), len(batch.x)) for batch in rows), strict=True)
            self.mean.copy_(torch.stack(sums).sum(0) / sum(counts))

    def adapt(self, support: Support, /) -> tuple[Tensor, Tensor]:
        """Return the mean to subtract, and the prototypes [E, N, D]."""
        x = support.x
        y = support.y
        mean = self.mean
        support_weights = 1 / count_class_rows(y, support.ways).gather(1, y).to(x.dtype)
        if mean is None:
            mean = (support_weights / support.ways).unsqueeze(1) @ x
        centred = x - mean
        # Dividing the weights, not the rows, by the norms saves two passes over the rows.
        support_weights = support_weights / torch.linalg.vector_norm(centred, dim=2).clamp_min(
            1e-12
        )
        prototypes = compute_weighted_class_sums(centred, support_weights, y, support.ways)
        return mean, F.normalize(prototypes, dim=2) if self.cosine else prototypes

    def predict(self, state: tuple[Tensor, Tensor], queries: Tensor, /) -> Tensor:
        """Return scaled negative squared distances [E, Q, N], omitting the query's squared norm."""
        mean, prototypes = state
        # Centring the products instead of the queries avoids a copy of the queries.
        rows = torch.cat([mean.expand(len(prototypes), 1, -1), prototypes], 1)
        offsets = (rows * rows[:, :1]).sum(2, keepdim=True)
        products = torch.baddbmm(offsets, rows, queries.mT, beta=-1)
        mean_squared_norm = offsets[:, :1]
        (mean_products, products) = products.tensor_split([1], 1)
        centred_squared_norms = torch.sub(
            compute_squared_norms(queries).unsqueeze(1) - mean_squared_norm, mean_products, alpha=2
        )
        inverse_norms = centred_squared_norms.clamp_min(1e-6 * mean_squared_norm + 1e-24).rsqrt()
        bias = -self.scale * compute_squared_norms(prototypes).unsqueeze(2)
        return torch.addcmul(bias, products, inverse_norms, value=2 * self.scale).mT
