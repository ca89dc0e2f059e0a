"""Heads for frozen features, compared with scikit-learn and easyfsl on the same episodes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from easyfsl import methods as easyfsl
from research_helpers import compute_logits, make_gaussian_clusters, make_support
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression

from handful import (
    BdCspn,
    EpisodeSampler,
    KernelRidge,
    LaplacianShot,
    Logistic,
    ProtoNet,
    PtMap,
    SimpleShot,
    Tim,
    evaluate,
)
from handful.heads.solvers import kernel
from handful.research.episodes.episode import LabelledBatch, Support

SIGNED_FEATURES = make_gaussian_clusters(feature_count=24, noise=1.2)


@pytest.fixture(params=[1, 5])
def episodes(request):
    batch = EpisodeSampler(SIGNED_FEATURES, shots=request.param, queries=6).sample(range(3))
    return batch.map_inputs(lambda x: F.normalize(x.relu(), dim=2))


def compute_reference_scores(create_reference, episodes):
    scores = []
    for x, y, queries in zip(episodes.support.x, episodes.support.y, episodes.queries, strict=True):
        reference = create_reference(x)
        reference.process_support_set(x, y)
        scores.append(reference(queries))
    return torch.stack(scores)


def test_simpleshot_matches_easyfsl(episodes):
    def create_reference(x):
        return easyfsl.SimpleShot(feature_centering=x.mean(0), feature_normalization=2)

    actual = compute_logits(SimpleShot(cosine=True, scale=1), episodes.support, episodes.queries)
    torch.testing.assert_close(
        (actual + 1) / 2, compute_reference_scores(create_reference, episodes)
    )


def test_simpleshot_balances_unequal_classes():
    x = torch.randn(2, 6, 8)
    y = torch.tensor([[2, 0, 1, 0, 0, 1], [1, 1, 1, 1, 2, 0]])
    x = x.double().requires_grad_()
    actual = SimpleShot().adapt(Support(x, y, 3))[1]
    expected = []
    for rows, labels in zip(x, y, strict=True):
        classes = [rows[labels == label] for label in range(3)]
        mean = sum(tensor.mean(0) for tensor in classes) / 3
        expected.append(torch.stack([F.normalize(tensor - mean).mean(0) for tensor in classes]))
    results = actual, torch.stack(expected)
    torch.testing.assert_close(
        *((tensor, torch.autograd.grad(tensor.sum(), x)) for tensor in results)
    )


def test_simpleshot_base_mean_subtracts_training_mean():
    learner = SimpleShot((2,), base_mean=True, scale=1)
    x = torch.tensor([[0.0, 1], [2, 1], [4, 1]])
    learner.refresh([LabelledBatch(x[:2], None), LabelledBatch(x[2:], None)])
    support = make_support([[5, 1], [2, 9]], [0, 1])
    logits = compute_logits(learner, support, torch.tensor([[[2.0, 3]]]).double())
    assert logits.flatten().tolist() == pytest.approx([-1, 1])


def test_bd_cspn_matches_easyfsl(episodes):
    actual = compute_logits(BdCspn(scale=1), episodes.support, episodes.queries)
    torch.testing.assert_close(
        actual, compute_reference_scores(lambda x: easyfsl.BDCSPN(), episodes)
    )


def test_laplacian_shot_matches_easyfsl(episodes):
    actual = compute_logits(LaplacianShot(), episodes.support, episodes.queries).softmax(2)
    expected = compute_reference_scores(lambda x: easyfsl.LaplacianShot(), episodes)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)  # easyfsl stops early.


def test_tim_adam_solver_matches_easyfsl(episodes):
    episodes = episodes.map_inputs(torch.Tensor.double)
    learner = Tim(solver="adam", steps=50, rate=1e-2, temperature=10, supervision=1)
    expected = compute_reference_scores(
        lambda x: easyfsl.TIM(fine_tuning_lr=1e-2, use_softmax=True), episodes
    )
    actual = compute_logits(learner, episodes.support, episodes.queries).softmax(2)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_tim_alternating_solver_reduces_objective(episodes):
    def compute_objective(steps):
        queries = compute_logits(Tim(steps=steps), episodes.support, episodes.queries).softmax(2)
        conditional_entropy = torch.special.entr(queries).sum(2).mean(1)
        marginal_entropy = torch.special.entr(queries.mean(1)).sum(1)
        return 0.1 * conditional_entropy - marginal_entropy

    assert (compute_objective(30) < compute_objective(0)).all()


def test_pt_map_matches_easyfsl(episodes):
    actual = compute_logits(
        PtMap(centre=False, sharpness=1, sinkhorn_steps=100), episodes.support, episodes.queries
    )
    expected = compute_reference_scores(lambda x: easyfsl.PTMAP(lambda_regularization=1), episodes)
    torch.testing.assert_close(actual.softmax(2), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("learner", [PtMap(), Tim()])
def test_transductive_head_outperforms_protonet_on_signed_features(learner):
    sampler = EpisodeSampler(SIGNED_FEATURES)
    gain = evaluate(learner, sampler, 100, "cpu").minus(evaluate(ProtoNet(), sampler, 100, "cpu"))
    assert gain.mean > 0.03


@pytest.mark.parametrize("sizes", [(5, 5, 5), (1, 3, 20), (20, 20, 20)])
def test_logistic_matches_scikit_learn(sizes):
    rows = np.concatenate([30 * label + np.arange(size) for label, size in enumerate(sizes)])
    x = F.normalize(SIGNED_FEATURES.x.double())
    y = SIGNED_FEATURES.y
    reference = LogisticRegression(alpha=0.01, class_weight="balanced", tol=1e-10, max_iter=5000)
    expected = reference.fit(x[rows], y[rows]).predict_proba(x[:90])
    for learner, tolerance in [(Logistic(steps=2000), 1e-4), (Logistic(), 0.03)]:
        actual = compute_logits(learner, make_support(x[rows], y[rows]), x[None, :90]).softmax(2)[0]
        np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("shots", [2, 12])
def test_kernel_ridge_matches_closed_form(shots):
    batch = (
        EpisodeSampler(SIGNED_FEATURES, 3, shots)
        .sample(range(1))
        .map_inputs(lambda x: F.normalize(x.double(), dim=2))
    )
    x = batch.support.x[0].numpy()
    y = batch.support.y[0].numpy()
    queries = batch.queries[0].numpy()
    residuals = x - np.stack([x[y == label].mean(0) for label in y])
    root = np.linalg.cholesky(np.linalg.inv(np.eye(24) + residuals.T @ residuals / x.var(0).sum()))
    examples, queries = ((rows - x.mean(0) / 2) @ root for rows in (x, queries))
    examples, queries = (
        rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (examples, queries)
    )
    rbf = RBF(kernel.SHARPNESS**-0.5)
    ones = np.ones((len(x), 1))
    system = np.block([[rbf(examples) + kernel.PENALTY * np.eye(len(x)), ones], [ones.T, 0]])
    solution = np.linalg.solve(system, np.vstack([np.eye(3)[y], np.zeros(3)]))
    actual = compute_logits(KernelRidge(scale=1), batch.support, batch.queries)[0]
    np.testing.assert_allclose(
        actual, rbf(queries, examples) @ solution[:-1] + solution[-1], atol=1e-3
    )


def test_kernel_ridge_separates_bimodal_classes():
    support = make_support([[1, 0], [-1, 0], [0, 1], [0, -1]], [0, 0, 1, 1])
    queries = torch.tensor([[[-1, 0.2], [0.2, -1], [1, 0.1]]]).double()
    assert compute_logits(KernelRidge(), support, queries).argmax(2).tolist() == [[0, 1, 0]]
