"""`FewShotClassifier` as a scikit-learn estimator."""

import copy

import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from handful import FewShotClassifier


@parametrize_with_checks([FewShotClassifier(None), FewShotClassifier(None, "ridge")])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_cross_val_score_accepts_paths(labelled_paths):
    assert cross_val_score(FewShotClassifier(), *labelled_paths, cv=3).tolist() == [1, 1, 1]


def test_clone_preserves_method():
    assert clone(FewShotClassifier(method="team")).method == "team"


def test_grid_search_accepts_pipeline_with_path_column(labelled_paths):
    paths, labels = labelled_paths
    table = np.array([[str(path), "a note"] for path in paths], dtype=object)
    column_selector = ColumnTransformer([("paths", "passthrough", [0])])
    pipeline = make_pipeline(column_selector, FewShotClassifier())
    search = GridSearchCV(pipeline, {"fewshotclassifier__method": ["kernel-ridge", "ridge"]}, cv=3)
    assert search.fit(table, labels).cv_results_["mean_test_score"].tolist() == [1, 1]
    assert search.predict(table).tolist() == labels


def test_fitted_estimator_supports_deepcopy(model, labelled_paths):
    paths, labels = labelled_paths
    assert copy.deepcopy(model).predict(paths).tolist() == labels
