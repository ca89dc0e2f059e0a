import numpy as np
import pytest
from feature_helpers import create_clusters, create_task, create_training_set, fit_estimator

from handful.encoders.features import DEFAULT_VIEW, ImageFeatures
from handful.heads import view_regressor
from handful.heads.kernel_ridge import KernelRidgeHead


def fit_head(task):
    return KernelRidgeHead().fit(create_training_set(task.features, task.labels))


def compute_recalls(head, task):
    labels = head.compute_logits(ImageFeatures({DEFAULT_VIEW: task.queries})).argmax(1)
    return (labels == task.targets).reshape(head.class_count, -1).mean(1)


def test_small_classes_keep_recall_under_class_imbalance():
    tasks = [create_task(1.8, shots=[1, 3, 20, 20, 20], seed=seed) for seed in range(20)]
    recalls = np.mean([compute_recalls(fit_head(task), task) for task in tasks], 0)
    np.testing.assert_array_less([0.4, 0.7, 0.85], recalls[:3])


def test_kernel_row_limit_costs_little_accuracy(monkeypatch):
    task = create_task(2.5, shots=20)
    exact_accuracy = compute_recalls(fit_head(task), task).mean()
    monkeypatch.setattr(view_regressor, "MAX_KERNEL_ROWS", 22)
    head = fit_head(task)
    assert len(head.regressors[DEFAULT_VIEW].solution.keys) == 20
    assert compute_recalls(head, task).mean() > exact_accuracy - 0.05


@pytest.mark.parametrize(
    "features",
    [np.zeros((6, 3)), np.ones((6, 3)), np.eye(2).repeat(3, 0) * -1e6],
    ids=["zeros", "constant", "large"],
)
def test_degenerate_features_give_finite_scores(features):
    predictions = fit_estimator(features, [0, 0, 0, 1, 1, 1]).classify(features)
    assert np.isfinite([(row.confidence, row.novelty) for row in predictions]).all()


def test_probabilities_are_invariant_to_feature_norm():
    features, labels = create_clusters()
    model = fit_estimator(features, labels)
    np.testing.assert_allclose(model.predict_proba(8 * features), model.predict_proba(features))
