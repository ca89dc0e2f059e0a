from dataclasses import replace
from itertools import combinations

import pytest
import torch
from research_helpers import compute_logits, make_gaussian_clusters, make_support

from handful import Embedded, EpisodeSampler, ProtoNet, Schedule, Team, evaluate, train
from handful.research.methods.team import compute_bidirectional_logits
from handful.research.networks.episodic_metric import EpisodicMetric


def compute_dense_metric(support, queries, neighbours=3, bank=()):
    """Return the unguarded Y and the guarded M, computed pair by pair as in the paper."""
    x = support.x[0]
    y = support.y[0]
    queries = queries[0]
    queries = queries if support.pool is None else torch.cat([queries, support.pool[0]])
    prototypes = [x[y == label].mean(0) for label in range(support.ways)]
    must_links = [x[i] - x[j] for i, j in combinations(range(len(x)), 2) if y[i] == y[j]]
    must_links += [row - prototypes[label] for row, label in zip(x, y, strict=True)]
    must_links += [
        r - queries[j] for r in x for j in (queries - r).norm(dim=1).argsort()[:neighbours]
    ]
    cannot_links = [a - b for a, b in combinations(prototypes, 2)]
    cannot_links += [a - b for a in prototypes for b in bank]
    a, c = (sum(d.outer(d) for d in links) / len(links) for links in (must_links, cannot_links))
    attracted = torch.eye(x.shape[1]) + 0.2 * a
    largest = torch.linalg.eigvals(torch.linalg.solve(attracted, c)).real.max().item()
    guarded = attracted - 0.2 * min(0.01, 0.9 / (0.2 * largest)) * c
    return attracted - 0.002 * c, guarded.inverse() + 2 * torch.cat([x, queries]).T.cov()


def recover_metric_matrix(metric, support, queries):
    """Recover the 2 x 2 matrix M from the distances that `metric` computes."""
    offsets = torch.tensor([[1.0, 0], [0, 1], [1, 1]]).double()
    distances, guarded = metric.compute_squared_distances(
        support, queries, queries[:, :1] + offsets
    )
    xx, yy, both = distances[0, 0].tolist()
    return torch.tensor([[xx, (both - xx - yy) / 2], [(both - xx - yy) / 2, yy]]), guarded.item()


def test_metric_matches_worked_example():
    support = make_support([[0, 0], [4, 0]], [0, 1])
    queries = torch.tensor([[[0.0, 1], [4, -1]]]).double()
    inverse, _ = recover_metric_matrix(EpisodicMetric(neighbours=1, alpha=0), support, queries)
    torch.testing.assert_close(inverse.inverse(), torch.tensor([[0.968, 0], [0, 1.1]]))
    metric, guarded = recover_metric_matrix(EpisodicMetric(neighbours=1), support, queries)
    expected = torch.tensor([[11.6997, -2.6667], [-2.6667, 2.2424]])
    torch.testing.assert_close(metric, expected, atol=1e-4, rtol=0)
    assert not guarded


@pytest.mark.parametrize("options", [{"alpha": 0, "gamma": 0}, {"metric": False}])
def test_identity_metric_reduces_to_protonet(options):
    support = make_support(torch.randn(6, 5), [0, 1, 2] * 2)
    queries = torch.randn(1, 9, 5).double()
    expected = compute_logits(ProtoNet(), support, queries).softmax(2)
    logits = compute_logits(Team(bisim=False, **options), support, queries)
    torch.testing.assert_close((-logits.square()).softmax(2), expected)
    squared = compute_logits(Team(bisim=False, squared=True, **options), support, queries)
    torch.testing.assert_close(squared.softmax(2), expected)


def test_guard_keeps_metric_positive_definite():
    support = make_support([[0, 0], [30, 0]], [0, 1])
    queries = torch.tensor([[[1.0, 1], [29, 0]]]).double()
    unguarded, _ = compute_dense_metric(support, queries, neighbours=0)
    assert torch.linalg.eigvalsh(unguarded)[0].item() == pytest.approx(-0.8)
    inverse, guarded = recover_metric_matrix(
        EpisodicMetric(neighbours=0, alpha=0), support, queries
    )
    assert torch.linalg.eigvalsh(inverse.inverse())[0].item() == pytest.approx(0.1)
    assert guarded


def test_guarded_episode_is_reported_and_has_finite_gradients():
    support = make_support([[0, 0], [30, 0]], [0, 1])
    queries = torch.tensor([[[1.0, 1], [29, 0]]]).double()
    support.x.requires_grad_()
    team = Team(neighbours=0)
    logits, notes = team.explain(team.adapt(support), queries)
    [gradient] = torch.autograd.grad(logits.sum(), support.x)
    assert notes["guarded"].all()
    assert gradient.isfinite().all()
    assert gradient.any()


@pytest.mark.parametrize("width", [3, 20, 80])
@pytest.mark.parametrize(("neighbours", "std"), [(3, 1), (0, 40), (99, 1)])
def test_low_rank_solution_matches_dense_values_and_gradients(width, neighbours, std):
    support = make_support(std * torch.randn(7, width), [2, 0, 1, 2, 2, 0, 3])
    queries = torch.randn(1, 8, width).double()
    anchors = torch.randn(1, 4, width).double()
    inputs = (support.x.requires_grad_(), queries.requires_grad_())
    differences = queries[0, :, None] - anchors[0]
    dense = (differences @ compute_dense_metric(support, queries, neighbours)[1] * differences).sum(
        2
    )
    low_rank = EpisodicMetric(neighbours).compute_squared_distances(support, queries, anchors)[0][0]
    torch.testing.assert_close(low_rank, dense)
    torch.testing.assert_close(*(torch.autograd.grad(d.sum(), inputs) for d in (low_rank, dense)))


@pytest.mark.parametrize("width", [3, 80])
@pytest.mark.parametrize("std", [1, 40])
def test_bank_and_pool_match_dense_solution(width, std):
    pool, queries, anchors = torch.randn(3, 1, 6, width).double()
    support = replace(make_support(torch.randn(4, width), [0, 1, 2, 1]), pool=pool)
    bank = std * torch.randn(9, width).double() + 1
    differences = queries[0, :, None] - anchors[0]
    dense = (differences @ compute_dense_metric(support, queries, bank=bank)[1] * differences).sum(
        2
    )
    low_rank, guarded = EpisodicMetric().compute_squared_distances(support, queries, anchors, bank)
    torch.testing.assert_close(low_rank[0], dense)
    assert guarded.item() == (std == 40)


def test_bank_is_refreshed_before_each_validation():
    data = make_gaussian_clusters()
    learner = Embedded(torch.nn.Linear(16, 4), Team((4,), 10, bank=True))
    stale = []

    def validate():
        means = learner.backbone(data.x.view(10, 30, 16)).mean(1)
        stale.append(not torch.allclose(learner.head.bank, means, atol=1e-5))
        return evaluate(learner, EpisodeSampler(data), 2, "cpu")

    schedule = Schedule(steps=6, validate_every=2, learning_rate=0.1)
    train(learner, EpisodeSampler(data), schedule, validate, device="cpu")
    assert stale == [False] * 3


def test_gradients_are_finite_at_zero_distance():
    support = make_support(torch.eye(3), [0, 1, 2])  # Repeated eigenvalues, too.
    queries = support.x.clone().requires_grad_()
    [gradient] = torch.autograd.grad(compute_logits(Team(), support, queries)[0, 0, 0], queries)
    assert gradient.isfinite().all()


def test_bidirectional_similarity_can_change_prediction():
    scores = compute_bidirectional_logits(torch.tensor([[[1, 5], [2, 2.5]]])).exp()
    assert scores[0, 1].tolist() == pytest.approx([0.167, 0.349], abs=1e-3)


def test_bidirectional_similarity_is_softmax_for_single_query():
    distances = torch.tensor([[[1.0, 5, 2]]])
    torch.testing.assert_close(compute_bidirectional_logits(distances), (-distances).log_softmax(2))


def test_transductive_trait_follows_metric_and_bisim():
    assert Team(metric=False).traits.transductive
    assert Team(bisim=False).traits.transductive
    assert not Team(metric=False, bisim=False).traits.transductive
