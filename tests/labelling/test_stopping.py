import pytest

from handful.classification.accuracy_estimation import AccuracyEstimate
from handful.labelling.stopping import evaluate_stopping_criterion


@pytest.mark.parametrize(
    ("correct_count", "lower_bound", "examples_per_class", "expected_reason", "may_stop"),
    [
        (99, 95, 5, "too_few_examples", False),
        (94.9, 91, 30, "below_target", False),
        (97, 85, 30, "wide_interval", False),
        (96, 91, 30, "target_reached", True),
    ],
)
def test_stopping_requires_target_accuracy_and_high_lower_bound(
    correct_count, lower_bound, examples_per_class, expected_reason, may_stop
):
    estimate = AccuracyEstimate(100, correct_count, lower_bound, 100)
    status = evaluate_stopping_criterion(
        estimate, dict.fromkeys("ab", examples_per_class), unlabelled_count=40
    )
    assert status.reason == expected_reason
    assert status.may_stop is may_stop
