"""Defect examples: how anomalous they are, and so how the detector and a classifier are fused.

The log odds of a defect are a weighted sum of the standardized anomaly score and the classifier's
log odds. benchmarks/anomaly_detection.py measures the result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from handful.anomaly.quantization import QuantizedPatches
from handful.anomaly.threshold import AnomalyThreshold

# At most this many defect examples are scored, each by its most anomalous patches.
MAX_DEFECT_COUNT = 32
PATCHES_PER_DEFECT = 64

# In standard deviations above good parts' mean score: a defect that the detector clearly sees, and
# the range to which one example's distance is clipped.
_CLEAR_SEPARATION = 3.0
_SEPARATION_RANGE = (-1.0, 4.0)
_PRIOR_EXAMPLE_COUNT = 0.5
# Where defects are anomalous, the odds are even this many standard deviations below the threshold.
_EVEN_ODDS_OFFSET = 0.75
_MIN_CLASSIFIER_WEIGHT = 0.7
# The log odds are scaled by this, from no defect example above the threshold to all of them.
_LOG_ODDS_SCALE_RANGE = (0.5, 1.2)
_MAX_LOG_ODDS = 40.0


@dataclass(frozen=True)
class DefectExamples:
    """The detector's record of the examples that are not good.

    Attributes:
        patches: By content identifier, their most anomalous patches, from which `scores` can be
            computed again when the good examples change.
        scores: Their anomaly scores.
    """

    patches: Mapping[bytes, QuantizedPatches] = field(default_factory=dict)
    scores: Sequence[float] = ()

    def compute_detector_weight(self, threshold: AnomalyThreshold) -> float:
        """Return 1 if the defects are clearly anomalous, and 0 if they score as good parts do."""
        separations = (np.array(self.scores) / threshold.mean - 1) / threshold.relative_std
        total = separations.clip(*_SEPARATION_RANGE).sum() / _CLEAR_SEPARATION
        weight = (total + _PRIOR_EXAMPLE_COUNT) / (len(self.scores) + _PRIOR_EXAMPLE_COUNT)
        return float(np.clip(weight, 0, 1))

    def compute_recall(self, threshold: AnomalyThreshold) -> float | None:
        """Return the fraction of the defect examples that the detector alone would reject."""
        return float(np.mean(np.array(self.scores) > threshold.value)) if self.scores else None

    def compute_defect_odds(
        self, xp: ModuleType, threshold: AnomalyThreshold, scores: Any, classifier_odds: Any
    ) -> Any:
        """Fuse anomaly `scores` [n, 1] with the classifier's odds of a defect [n, 1].

        A high score always counts, as the defect may be of a new kind. A low score counts only as
        far as the known defects have high ones.
        """
        weight = self.compute_detector_weight(threshold)
        deviations = threshold.standardize_scores(scores)
        weighted = (deviations + _EVEN_ODDS_OFFSET) * weight
        classifier_weight = 1 - (1 - _MIN_CLASSIFIER_WEIGHT) * weight
        log_odds = xp.where(weighted < deviations, deviations, weighted)
        log_odds = log_odds + xp.log(classifier_odds) * classifier_weight
        if (recall := self.compute_recall(threshold)) is not None:
            log_odds = log_odds * float(np.interp(recall, (0, 1), _LOG_ODDS_SCALE_RANGE))
        return xp.exp(xp.where(log_odds < _MAX_LOG_ODDS, log_odds, _MAX_LOG_ODDS))
