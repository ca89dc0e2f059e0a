"""The fusion of the anomaly score with a classifier's odds of a defect."""

import numpy as np

from handful.anomaly.defects import DefectExamples
from handful.anomaly.threshold import AnomalyThreshold

THRESHOLD = AnomalyThreshold(value=0.25, mean=0.2, relative_std=0.15)


def compute_odds(defect_scores, anomaly_score, classifier_odds):
    defects = DefectExamples(scores=defect_scores)
    return defects.compute_defect_odds(
        np, THRESHOLD, np.array([[anomaly_score]]), np.array([[classifier_odds]])
    ).item()


def test_classifier_decides_if_defect_examples_have_typical_scores():
    assert compute_odds([0.2] * 3, anomaly_score=0.2, classifier_odds=2.0) > 1


def test_low_anomaly_score_passes_if_defect_examples_have_high_scores():
    assert compute_odds([0.4] * 3, anomaly_score=0.2, classifier_odds=2.0) < 1


def test_high_anomaly_score_rejects_even_if_defect_examples_have_typical_scores():
    assert compute_odds([0.2] * 10, anomaly_score=0.5, classifier_odds=0.05) > 1
