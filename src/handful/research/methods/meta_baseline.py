"""Meta-Baseline (Chen, Liu, Xu, Darrell and Wang, ICCV 2021; arXiv:2003.04390).

A backbone is pretrained as a standard classifier (the recipe's `pretrain`), then fine-tuned on
episodes. A query is assigned to the class mean with the highest cosine similarity.
Departure from the paper: the scale is parameterised by its logarithm.

Shapes: E episodes, Q queries, N classes, D features.
"""

from torch import Tensor

from handful.research.episodes.episode import Support
from handful.research.episodes.learner import Learner
from handful.research.episodes.ops import compute_class_means, compute_cosine_similarities
from handful.research.networks.learned_scale import LearnedScale


class MetaBaseline(Learner[Tensor]):
    """Nearest class mean by cosine. Untrained, it is the paper's Classifier-Baseline.

    Args:
        scale: Initial value of the learned factor on the cosine similarities.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(MetaBaseline(), EpisodeSampler(data, ways=2), 10).accuracy
        1.0
    """

    def __init__(self, *, scale: float = 10.0) -> None:
        super().__init__()
        self.scale = LearnedScale("scale", scale)

    def adapt(self, support: Support, /) -> Tensor:
        """Return the class means [E, N, D]."""
        return compute_class_means(support.x, support.y, support.ways)

    def predict(self, means: Tensor, queries: Tensor, /) -> Tensor:
        return self.scale() * compute_cosine_similarities(queries, means)
