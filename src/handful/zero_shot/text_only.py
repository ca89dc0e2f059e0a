"""The logit scale and the novelty score of classes that have only a text."""

from types import ModuleType

from handful.core.arrays import PER_ROW, Tensor

# Converts cosines to logits. Fitted by log loss in benchmarks/tune_zero_shot.py.
LOGIT_SCALE = 88.0
# Above this novelty an image is unknown, as about 5% of the named classes' images are.
NOVELTY_THRESHOLD = 0.77
# The cosine between an image and a text that describes it well, and one that is unrelated to it.
_MATCHING_COSINE = 0.16
_UNRELATED_COSINE = 0.06


def compute_text_novelty(xp: ModuleType, matches: Tensor) -> Tensor:
    """Map image-text cosines [n, N] to [n, 1]: about 0 for a good match, and 1 for none."""
    return (_MATCHING_COSINE - xp.amax(matches, **PER_ROW)) / (_MATCHING_COSINE - _UNRELATED_COSINE)
