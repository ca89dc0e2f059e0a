"""Selecting a head and its options by the `method` string."""

import pytest
from feature_helpers import create_clusters, create_task, fit_estimator, requires_torch

from handful.utils.errors import SettingError


def classify_queries(method):
    task = create_task(2)
    return fit_estimator(task.features, task.labels, method).classify(task.queries)


@pytest.mark.parametrize(
    "method",
    [
        "kernel-ridge:penalty=0.06:scale=14",
        "kernel-ridge:scale=14.0",
        "ridge:penalty=0.1:scale=14",
        pytest.param("protonet:temperature=0.08:soft_k_means=0", marks=requires_torch),
    ],
)
def test_explicit_default_options_do_not_change_predictions(method):
    assert classify_queries(method) == classify_queries(method.partition(":")[0])


@pytest.mark.parametrize(
    "method",
    [
        "kernel-ridge:penalty=1",
        "kernel-ridge:scale=5",
        "ridge:penalty=1",
        pytest.param("protonet:temperature=1", marks=requires_torch),
    ],
)
def test_non_default_option_changes_predictions(method):
    assert classify_queries(method) != classify_queries(method.partition(":")[0])


@requires_torch
def test_option_without_effect_is_rejected():
    with pytest.raises(SettingError, match="unlabelled images"):
        fit_estimator(*create_clusters(), "protonet:soft_k_means=1")


def test_misspelled_method_error_suggests_name():
    with pytest.raises(SettingError, match="Did you mean 'protonet'"):
        fit_estimator(*create_clusters(), "protnet")
