"""BD-CSPN (Liu, Song and Qin, ECCV 2020; arXiv:1911.10713).

Queries are pseudo-labelled by their nearest prototype, and the prototypes are re-estimated with
them. Departure from the paper: all queries are used, not only each class's most confident ones.
"""

from torch import Tensor

from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.episodes.ops import compute_cosine_similarities, compute_rectified_prototypes
from handful.utils.errors import require


class BdCspn(Learner[Support]):
    """Cosine similarity to rectified prototypes.

    Args:
        sharpness: A row's weight in its prototype is exp(`sharpness` * their cosine similarity).
        scale: Multiplies the cosines into logits.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(BdCspn(sharpness=2.0), EpisodeSampler(data, ways=2), 10).accuracy
        1.0
    """

    traits = Traits(transductive=True)

    def __init__(self, *, sharpness: float = 1.0, scale: float = 25.0) -> None:
        super().__init__()
        require(0 <= sharpness <= 40, f"sharpness must be from 0 to 40, got {sharpness}.")
        require(scale > 0, f"scale must be positive, got {scale}.")
        self.sharpness = sharpness
        self.scale = scale

    def adapt(self, support: Support, /) -> Support:
        return support

    def predict(self, support: Support, queries: Tensor, /) -> Tensor:
        return self.scale * compute_cosine_similarities(
            queries, compute_rectified_prototypes(support, queries, self.sharpness)
        )
