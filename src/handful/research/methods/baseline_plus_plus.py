"""Baseline++ (Chen, Liu, Kira, Wang and Huang, ICLR 2019; arXiv:1904.04232).

A transfer-learning baseline. The backbone is trained on all training classes with a cosine
classifier. For a new task the backbone is frozen and new class vectors are fitted.

Departures from the paper:
- A training batch is an episode's images with their data set labels, so it is class-balanced.
- A task's vectors are initialised to the class means and fitted on the full support set, so
  predictions are deterministic. The paper uses random initialisation and batches of four.
- That fit is class-balanced, which has no effect when class sizes are equal.
- The vectors have unit norm, as in the paper. The reference code also learns their norms.
- The option `centre`, which is off by default.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.learner import Learner
from handful.research.episodes.ops import (
    compute_class_means,
    compute_cosine_similarities,
    encode_one_hot,
)
from handful.research.networks.gradient_based import compute_support_weights
from handful.utils.errors import SettingError, require

_MOMENTUM = 0.9


class BaselinePlusPlus(Learner[Tensor]):
    """A cosine classifier. The feature `shape` (D,) and `classes` are needed only for training.

    Args:
        scale: Multiplies the cosine similarities.
        steps: Number of gradient descent steps, with momentum, on a task's class vectors.
        rate: The learning rate of those steps.
        centre: Subtract the mean training feature, which the paper does not. With thousands of
            classes, each is sampled so rarely that its vector otherwise learns mostly that mean.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(BaselinePlusPlus(), EpisodeSampler(data, ways=2, shots=2), 10).accuracy
        1.0
    """

    mean: Tensor | None

    def __init__(
        self,
        shape: tuple[int, ...] | None = None,
        classes: int = 0,
        *,
        scale: float = 10.0,
        steps: int = 100,
        rate: float = 0.001,
        centre: bool = False,
    ) -> None:
        super().__init__()
        require(scale > 0, f"scale must be positive, got {scale}.")
        require(rate > 0, f"rate must be positive, got {rate}.")
        require(steps >= 0, f"steps must not be negative, got {steps}.")
        self.scale = scale
        self.steps = steps
        self.rate = rate
        self.classifier = nn.Linear(shape[0], classes, bias=False) if shape and classes else None
        require(not centre or bool(shape), "centre=true needs a run that was trained with it.")
        self.register_buffer("mean", torch.zeros(shape) if centre and shape else None)

    def adapt(self, support: Support, /) -> Tensor:
        """Fit and return one vector per class [E, N, D]."""
        x = F.normalize(self._subtract_mean(support.x), dim=2)
        labels = encode_one_hot(support.y, support.ways, x).mT
        support_weights = compute_support_weights(support).unsqueeze(1) * (self.scale / x.shape[1])
        vectors = F.normalize(compute_class_means(x, support.y, support.ways), dim=2)
        velocity = torch.zeros_like(vectors)
        for _ in range(self.steps):
            norms = torch.linalg.vector_norm(vectors, dim=2, keepdim=True).clamp_min(1e-12)
            directions = vectors / norms
            errors = ((self.scale * directions @ x.mT).softmax(1) - labels) * support_weights
            d_directions = errors @ x
            # The cross-entropy gradient, without its radial component: cosines ignore the norm.
            gradient = (
                d_directions - directions * (d_directions * directions).sum(2, keepdim=True)
            ) / norms
            velocity = gradient.add(velocity, alpha=_MOMENTUM)
            vectors = vectors.add(velocity, alpha=-self.rate)
        return vectors

    def predict(self, vectors: Tensor, queries: Tensor, /) -> Tensor:
        return self.scale * compute_cosine_similarities(self._subtract_mean(queries), vectors)

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        support = episode.support
        if self.classifier is None or support.classes is None:
            raise SettingError(
                "Baseline++ trains on the data set's class labels. Pass the feature `shape` and "
                "the number of classes (`classes`), and use episodes from an EpisodeSampler."
            )
        rows = torch.cat([support.x, episode.queries], 1).flatten(0, 1)
        if self.mean is not None:
            mean = rows.mean(0)
            rows = rows - mean
            if self.training:
                self.mean.lerp_(mean.detach(), 0.1)
        labels = support.classes.gather(1, torch.cat([support.y, episode.targets], 1))
        vectors = self.scale * F.normalize(self.classifier.weight)
        return {"main": F.cross_entropy(F.linear(F.normalize(rows), vectors), labels.flatten())}

    def _subtract_mean(self, features: Tensor) -> Tensor:
        return features if self.mean is None else features - self.mean
