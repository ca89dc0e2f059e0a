import numpy as np
import pytest

from handful.labelling import label_margins


@pytest.mark.parametrize("block_size", [1500, 40])
def test_mislabelled_examples_have_the_lowest_margins(block_size, monkeypatch):
    monkeypatch.setattr(label_margins, "_MAX_BLOCK_SIZE", block_size)
    labels = np.arange(90) % 3
    features = np.eye(16)[labels] + np.random.default_rng(0).normal(0, 0.15, (90, 16))
    labels[[4, 50]] = [2, 0]
    margins = label_margins.compute_label_margins(features, labels)
    assert set(margins.argsort()[:2]) == {4, 50}


def test_the_outlier_of_a_single_class_has_the_lowest_margin():
    features = np.eye(4)[[0, 0, 1, 0, 0]]
    assert label_margins.compute_label_margins(features, np.zeros(5, int)).argmin() == 2
