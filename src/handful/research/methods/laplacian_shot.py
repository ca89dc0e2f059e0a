"""LaplacianShot (Ziko, Dolz, Granger and Ben Ayed, ICML 2020; arXiv:2006.15486).

A query's label minimises its distance to the prototype plus a Laplacian term, which favours the
labels of its nearest neighbours among the queries.
Departures from the paper: a fixed number of steps, and `scale`, which is 1 in the paper.

Shapes: E episodes, Q queries, N classes.
"""

import torch
from torch import Tensor

from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.episodes.ops import (
    compute_class_means,
    compute_rectified_prototypes,
    compute_squared_distances,
    find_nearest_rows,
)
from handful.utils.errors import require


class LaplacianShot(Learner[Support]):
    """Iterates Y = softmax(-distances + weight * the sum of the neighbours' Y).

    Args:
        neighbours: Number of neighbours of each query, excluding itself.
        weight: The paper's lambda.
        steps: Number of iterations.
        rectify: Use BD-CSPN's rectified prototypes, as the paper's best results do.
        scale: Multiplies the squared distances.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(LaplacianShot(neighbours=3), EpisodeSampler(data, ways=2), 10).accuracy
        1.0
    """

    traits = Traits(transductive=True)

    def __init__(
        self,
        *,
        neighbours: int = 2,
        weight: float = 0.7,
        steps: int = 20,
        rectify: bool = True,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        require(neighbours >= 0, f"neighbours must not be negative, got {neighbours}.")
        require(weight >= 0, f"weight must not be negative, got {weight}.")
        require(steps >= 0, f"steps must not be negative, got {steps}.")
        require(scale > 0, f"scale must be positive, got {scale}.")
        self.neighbours = neighbours
        self.weight = weight
        self.steps = steps
        self.rectify = rectify
        self.scale = scale

    def adapt(self, support: Support, /) -> Support:
        return support

    def predict(self, support: Support, queries: Tensor, /) -> Tensor:
        if self.rectify:
            prototypes = compute_rectified_prototypes(support, queries, 1)
        else:
            prototypes = compute_class_means(support.x, support.y, support.ways)
        # Logits are laid out [E, N, Q], so the softmax vectorises over contiguous queries.
        logits = unary_logits = -self.scale * compute_squared_distances(prototypes, queries)
        neighbour_indices = find_nearest_rows(
            queries, queries, min(self.neighbours + 1, queries.shape[1])
        )[..., 1:]
        columns = [
            rank.unsqueeze(1).expand_as(logits)
            for rank in neighbour_indices.mT.contiguous().unbind(1)
        ]
        for _ in range(self.steps):
            probabilities = logits.softmax(1)
            logits = unary_logits
            for neighbour in columns:
                logits = torch.add(logits, probabilities.gather(2, neighbour), alpha=self.weight)
        return logits.mT
