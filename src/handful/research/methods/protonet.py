"""Prototypical Networks (Snell, Swersky and Zemel, 2017; arXiv:1703.05175).

A class's prototype is the mean of its examples, and a query is assigned to the nearest prototype.
With unlabelled images, the means can be refined by soft k-means (Ren et al., 2018).
Departure from the papers: a temperature, whose default has no effect.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

import torch
from torch import Tensor

from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.episodes.ops import (
    compute_class_means,
    compute_distance_logits,
    compute_weighted_means,
    encode_one_hot,
)
from handful.utils.errors import require


class ProtoNet(Learner[Tensor]):
    """Nearest class mean under squared Euclidean distance.

    Args:
        temperature: Divides the logits. It affects confidence and training, not the argmax.
        soft_k_means: Number of soft k-means steps on any unlabelled images. The paper uses 1.

    Example:
        >>> examples = torch.tensor([[[0.0], [2.0], [9.0]]])
        >>> support = Support(examples, torch.tensor([[0, 0, 1]]), ways=2)
        >>> protonet = ProtoNet()
        >>> prototypes = protonet.adapt(support)
        >>> prototypes.tolist()
        [[[1.0], [9.0]]]
        >>> protonet.predict(prototypes, torch.tensor([[[4.0], [6.0]]])).argmax(2).tolist()
        [[0, 1]]
    """

    def __init__(self, *, temperature: float = 1.0, soft_k_means: int = 0) -> None:
        refines = soft_k_means > 0
        super().__init__(Traits(uses_unlabelled=refines, needs_unlabelled=refines))
        require(temperature > 0, f"temperature must be positive, got {temperature}.")
        require(soft_k_means >= 0, f"soft_k_means must not be negative, got {soft_k_means}.")
        self.temperature = temperature
        self.soft_k_means = soft_k_means

    def adapt(self, support: Support, /) -> Tensor:
        """Reduce examples [E, S, D] to one prototype per class [E, N, D]."""
        prototypes = compute_class_means(support.x, support.y, support.ways)
        if support.pool is not None:
            for _ in range(self.soft_k_means):
                prototypes = self._refine_prototypes(prototypes, support, support.pool)
        return prototypes

    def predict(self, prototypes: Tensor, queries: Tensor, /) -> Tensor:
        """Score queries [E, Q, D] by squared distance to each prototype: logits [E, Q, N]."""
        return compute_distance_logits(queries, prototypes, scale=1 / self.temperature)

    def _refine_prototypes(
        self, prototypes: Tensor, support: Support, unlabelled: Tensor
    ) -> Tensor:
        """Run one soft k-means step: unlabelled rows are weighted by their class probabilities."""
        labels = encode_one_hot(support.y, support.ways, support.x)
        probabilities = self.predict(prototypes, unlabelled).softmax(2)
        rows = torch.cat([support.x, unlabelled], 1)
        return compute_weighted_means(rows, torch.cat([labels, probabilities], 1))
