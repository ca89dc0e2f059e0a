import pytest
import torch
import torch.nn.functional as F
from research_helpers import compute_logits, make_support

from handful import Episode, Siamese


@pytest.fixture
def siamese():
    model = Siamese((5,)).double()
    torch.nn.init.normal_(model.weights)
    return model


def test_pair_logits_are_symmetric_with_constant_diagonal(siamese):
    rows = torch.randn(1, 6, 5).double()
    logits = siamese.compute_pair_logits(rows, rows)[0]
    torch.testing.assert_close(logits, logits.T)
    assert logits.diagonal().unique().tolist() == [siamese.bias.item()]


def test_class_score_is_mean_logit_of_supports(siamese):
    support = make_support(torch.randn(3, 5), [1, 0, 1])
    query = torch.randn(1, 1, 5).double()
    first, second, third = siamese.compute_pair_logits(query, support.x)[0, 0]
    expected = torch.stack([second, (first + third) / 2])
    torch.testing.assert_close(compute_logits(siamese, support, query)[0, 0], expected)


def test_loss_balances_positive_and_negative_pairs(siamese):
    support = make_support(torch.randn(9, 5), range(9))
    queries = torch.randn(1, 9, 5).double()
    logits = siamese.compute_pair_logits(support.x, queries)[0]
    is_match = torch.eye(9, dtype=torch.bool)
    expected = (F.softplus(-logits[is_match]).mean() + F.softplus(logits[~is_match]).mean()) / 2
    torch.testing.assert_close(siamese.loss(Episode(support, queries, support.y))["main"], expected)
