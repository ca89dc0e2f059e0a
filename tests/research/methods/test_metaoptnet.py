import numpy as np
import pytest
import torch
from research_helpers import compute_logits, make_gaussian_clusters, make_support
from scipy.optimize import LinearConstraint, minimize
from sklearn.svm import LinearSVC

from handful import EpisodeSampler, MetaOptNet

UNEQUAL_LABELS = [0] + [1] * 3 + [2] * 6


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("cost", [0.01, 0.1])
def test_weights_match_scikit_learn_crammer_singer_svm(width, cost):
    sampler = EpisodeSampler(make_gaussian_clusters(feature_count=width, noise=2), ways=4, shots=5)
    support = sampler.sample(range(3)).support.map_inputs(torch.Tensor.double)
    with torch.no_grad():
        actual = MetaOptNet(cost=cost, ridge=0, steps=1500 if width == 3 else 60).adapt(support)
    reference = LinearSVC(C=cost, multi_class="crammer_singer", fit_intercept=False, tol=1e-5)
    for weights, x, y in zip(actual, support.x, support.y, strict=True):
        np.testing.assert_allclose(weights.T, reference.fit(x, y).coef_, atol=1e-3)


def test_default_steps_approach_scipy_optimum_on_unequal_classes():
    x = np.random.default_rng(0).normal(size=(10, 8)) + 0.5
    labels = np.eye(3)[UNEQUAL_LABELS]
    curvature = np.kron(x @ x.T + np.eye(10), np.eye(3))
    row_weights = labels * 10 / 3 / labels.sum(0)
    limits = 0.1 * row_weights
    margins = np.sqrt(row_weights).ravel()
    optimum = minimize(
        lambda a: (a @ curvature @ a / 2 - a @ margins, curvature @ a - margins),
        np.zeros(30),
        jac=True,
        bounds=[(None, limit) for limit in limits.ravel()],
        constraints=LinearConstraint(np.kron(np.eye(10), np.ones(3)), 0, 0),
        method="SLSQP",
        tol=1e-12,
    ).x.reshape(10, 3)
    assert np.isclose(optimum, limits)[labels == 1].any()  # The cost constraint must be active.
    weights = MetaOptNet().adapt(make_support(x, UNEQUAL_LABELS))[0].detach()
    np.testing.assert_allclose(weights, x.T @ optimum, atol=3e-3)


def test_gradient_matches_finite_difference_of_converged_solution():
    examples, direction = torch.randn(2, 10, 8).double()
    queries = torch.randn(1, 4, 8).double()
    weights = torch.randn(4, 3).double()

    def compute_objective(x, **options):
        return (
            compute_logits(MetaOptNet(**options), make_support(x, UNEQUAL_LABELS), queries)
            * weights
        ).sum()

    ahead, behind = (
        compute_objective(examples + step * direction, steps=200) for step in (1e-6, -1e-6)
    )
    [gradient] = torch.autograd.grad(compute_objective(examples.requires_grad_()), examples)
    assert (gradient * direction).sum().item() == pytest.approx(
        (ahead - behind).item() / 2e-6, 0.03
    )


def test_label_smoothing_is_distributed_over_incorrect_classes():
    episode = EpisodeSampler(make_gaussian_clusters()).sample(range(2))
    learner = MetaOptNet(smoothing=0.2)
    log_probabilities = compute_logits(learner, episode.support, episode.queries).log_softmax(2)
    smoothed_targets = torch.full_like(log_probabilities, 0.05).scatter(
        2, episode.targets[..., None], 0.8
    )
    torch.testing.assert_close(
        learner.loss(episode)["main"], -(smoothed_targets * log_probabilities).sum(2).mean()
    )
