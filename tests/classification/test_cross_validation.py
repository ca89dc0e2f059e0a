import numpy as np
from feature_helpers import create_training_set

from handful.classification.cross_validation import generate_folds


def test_folds_hold_out_each_example_once_except_singletons():
    training_set = create_training_set(np.eye(10), [0, 1, 1, *[2] * 7])
    assert sum(generate_folds(training_set)).tolist() == [0] + [1] * 9


def test_every_fold_trains_on_every_class():
    training_set = create_training_set(np.eye(10), [0, 1, 1, *[2] * 7])
    classes = [set(training_set.class_indices[~mask]) for mask in generate_folds(training_set)]
    assert classes == [{0, 1, 2}] * 5


def test_near_duplicates_share_a_fold():
    groups = [0, 0, 1, 2, 1, 2, 3, 1]
    training_set = create_training_set(np.eye(8), [0, 0, 1, 1, 1, 1, 1, 1], groups)
    folds = [np.flatnonzero(mask).tolist() for mask in generate_folds(training_set)]
    assert folds == [[2, 4, 7], [3, 5], [6]]
