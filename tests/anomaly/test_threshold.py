"""The anomaly score above which an image is rejected."""

import numpy as np
import pytest

from handful.anomaly.threshold import AnomalyThreshold


@pytest.mark.parametrize("example_count", [5, 10, 200])
@pytest.mark.parametrize("rate", [0.02, 0.2])
def test_threshold_achieves_false_positive_rate(example_count, rate):
    trials = 0.14 + np.random.default_rng(0).lognormal(-3, 0.5, (300, example_count + 200))
    rejected_fractions = []
    for scores in trials:
        threshold = AnomalyThreshold.fit(scores[:example_count].tolist(), rate)
        rejected_fractions.append((scores[example_count:] > threshold.value).mean())
    assert np.mean(rejected_fractions) == pytest.approx(rate, abs=0.025, rel=0.3)
