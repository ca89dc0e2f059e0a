import pytest
import torch
import torch.nn.functional as F
from research_helpers import compute_logits, make_support

from handful import Matching, ProtoNet
from handful.research.networks.episodic_metric import EpisodicMetric


@pytest.fixture
def task():
    return make_support(torch.randn(6, 5), [0, 1, 2, 2, 1, 0]), torch.randn(1, 4, 5).double()


def test_probabilities_equal_summed_cosine_attention(task):
    support, queries = task
    attention = F.cosine_similarity(queries[0, :, None], support.x[0], dim=2).softmax(1)
    expected = attention @ F.one_hot(support.y[0]).double()
    torch.testing.assert_close(compute_logits(Matching(), *task)[0].exp(), expected)


def test_summed_attention_can_disagree_with_nearest_prototype():
    support = make_support([[1, 0], [-1, 0], [0.6, 0.8], [0.6, -0.8]], [0, 0, 1, 1])
    query = torch.tensor([[[1.0, 0]]]).double()
    assert compute_logits(Matching(scale=10), support, query).argmax() == 0
    assert compute_logits(ProtoNet(), support, query).argmax() == 1


def test_balance_removes_bias_towards_large_class():
    support = make_support([[1, 0]] + [[0, 1]] * 9, [0] + [1] * 9)
    query = torch.tensor([[[1.0, 0]]]).double()
    assert compute_logits(Matching(), support, query).argmax() == 0
    assert compute_logits(Matching(balance=False), support, query).argmax() == 1


def test_fce_with_zero_weights_is_identity(task):
    fce_learner = Matching((5,), fce=True).double()
    baseline_logits = compute_logits(Matching(), *task)
    assert not torch.allclose(compute_logits(fce_learner, *task), baseline_logits)
    for weights in fce_learner.parameters():
        weights.detach().zero_()
    torch.testing.assert_close(compute_logits(fce_learner, *task), baseline_logits)


def test_fce_scores_queries_independently(task):
    fce_learner = Matching((5,), fce=True).double()
    (support, queries) = task
    single_query_logits = compute_logits(fce_learner, support, queries[:, 2:3])
    torch.testing.assert_close(
        single_query_logits, compute_logits(fce_learner, support, queries)[:, 2:3]
    )


def test_identity_metric_leaves_logits_unchanged(task):
    metric_learner = Matching(scale=4, metric=True)
    baseline_logits = compute_logits(Matching(scale=4), *task)
    assert not torch.allclose(compute_logits(metric_learner, *task), baseline_logits)
    metric_learner.metric = EpisodicMetric(alpha=0, gamma=0)
    torch.testing.assert_close(compute_logits(metric_learner, *task), baseline_logits)
