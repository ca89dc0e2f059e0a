"""Which images skip the expensive stage of a cascade."""

import numpy as np
from feature_helpers import FIRST_STAGE, SECOND_STAGE, create_views, fit_cascade

from handful.core.inference import run_predictor

NOISE_BY_VIEW = {"cheap": 1.8, "uninformative": 30, "expensive": 1.5}


class RecordingSource:
    """A `FeatureSource` that records the rows whose expensive view is fetched."""

    def __init__(self, features):
        self.features = features
        self.errors = {}
        self.expensive_rows = []

    def __len__(self):
        return len(self.features)

    def fetch_views(self, views, rows):
        if "expensive" in views:
            self.expensive_rows += rows.tolist()
        return self.features.fetch_views(views, rows)


def count_second_stage_rows(noise_by_view, row_count):
    classifier, _ = fit_cascade(noise_by_view)
    source = RecordingSource(create_views(row_count, noise_by_view, seed=2)[0])
    run_predictor(classifier, source)
    return len(source.expensive_rows)


def compute_accuracy(*stage_priors):
    classifier, _ = fit_cascade(NOISE_BY_VIEW, stage_priors)
    features, labels = create_views(500, NOISE_BY_VIEW, seed=2)
    return np.mean(run_predictor(classifier, features).label_indices == labels)


def test_only_some_images_reach_second_stage():
    assert 50 < count_second_stage_rows(NOISE_BY_VIEW, 500) < 400


def test_cascade_is_nearly_as_accurate_as_second_stage():
    accuracy = compute_accuracy(FIRST_STAGE, SECOND_STAGE)
    assert accuracy > compute_accuracy(FIRST_STAGE) + 0.03
    assert accuracy > compute_accuracy(SECOND_STAGE) - 0.015


def test_exit_rate_falls_with_noise_of_first_stage():
    low, medium, high = (
        count_second_stage_rows({"cheap": noise, "uninformative": 30, "expensive": 1}, 200)
        for noise in (0.5, 2, 30)
    )
    assert low < 40 < medium < high
    assert high > 190


def test_out_of_distribution_images_do_not_exit_early():
    classifier, _ = fit_cascade(dict.fromkeys(SECOND_STAGE, 0.5))
    source = RecordingSource(create_views(100, dict.fromkeys(SECOND_STAGE, 1e6), seed=3)[0])
    batch = run_predictor(classifier, source)
    assert source.expensive_rows == list(range(100))
    assert batch.unknown.mean() > 0.95


def test_prediction_is_independent_of_other_rows():
    classifier, _ = fit_cascade(NOISE_BY_VIEW)
    features, _ = create_views(40, NOISE_BY_VIEW, seed=2)
    expected = [run_predictor(classifier, features[[row]]).probabilities[0] for row in range(40)]
    in_order = run_predictor(classifier, features).probabilities
    in_reverse = run_predictor(classifier, features[::-1]).probabilities
    np.testing.assert_allclose(in_order, expected, atol=1e-9)
    np.testing.assert_allclose(in_reverse[::-1], expected, atol=1e-9)
