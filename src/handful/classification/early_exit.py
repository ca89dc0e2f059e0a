"""Early exit for the encoder cascade: which images skip the expensive stage."""

from dataclasses import dataclass
from types import ModuleType
from typing import Self

from handful.core.arrays import PER_ROW, Tensor
from handful.encoders.features import ViewWeights
from handful.heads.kernel_ridge import FittedKernelRidge

# The top-1 minus top-2 score that later views rarely overturn, if they have all the weight.
# Chosen in benchmarks/tune_view_weights.py, by the fraction of images that exit.
MARGIN = 0.39
_MIN_CONFIDENCE = 0.5


@dataclass(frozen=True)
class EarlyExitRule:
    """Exit if the logit margin exceeds `min_margin`, confidence 0.5, and the image is not novel."""

    min_margin: float

    @classmethod
    def from_heads(
        cls, stage_head: FittedKernelRidge, stage_views: ViewWeights, final_head: FittedKernelRidge
    ) -> Self:
        """Set the margin in proportion to the final weight of the views that this stage lacks."""
        missing_weight = sum(
            weight for view, weight in final_head.weights.items() if view not in stage_views
        )
        return cls(MARGIN * missing_weight * stage_head.scale)

    def compute_exit_margin(
        self, xp: ModuleType, logits: Tensor, probabilities: Tensor, novelty_margin: Tensor
    ) -> Tensor:
        """Return [n, 1], positive where all three conditions hold.

        Args:
            novelty_margin: The novelty threshold minus each image's novelty [n, 1].
        """
        top_logit = xp.amax(logits, **PER_ROW)
        second_logit = xp.amax(xp.where(logits < top_logit, logits, -1e30), **PER_ROW)
        conditions = [
            top_logit - second_logit - self.min_margin,
            xp.amax(probabilities, **PER_ROW) - _MIN_CONFIDENCE,
            novelty_margin,
        ]
        return xp.amin(xp.concatenate(conditions, axis=-1), **PER_ROW)
