import pytest
from feature_helpers import SECOND_STAGE, fit_cascade


@pytest.mark.parametrize("informative_view", ["cheap", "expensive"])
def test_informative_view_gets_most_weight(informative_view):
    _, report = fit_cascade(dict.fromkeys(SECOND_STAGE, 30) | {informative_view: 1})
    assert report.views[informative_view] > 0.6
    assert sum(report.views.values()) == pytest.approx(1)


def test_one_shot_weights_equal_prior():
    _, report = fit_cascade({"cheap": 1, "uninformative": 30, "expensive": 30}, shots=1)
    assert report.views == {"cheap": 0.25, "uninformative": 0.25, "expensive": 0.5}


def test_weight_fitting_does_not_leak_into_cross_validation():
    views = [str(index) for index in range(12)]
    correct_count = 0
    for seed in range(10):
        _, report = fit_cascade(dict.fromkeys(views, 1e6), [dict.fromkeys(views, 1.0)], seed=seed)
        correct_count += sum(
            count for actual, predicted, count in report.confusion if actual == predicted
        )
    assert correct_count / 300 < 0.26  # Chance accuracy is 0.2.
