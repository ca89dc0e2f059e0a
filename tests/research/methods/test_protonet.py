from dataclasses import replace

import pytest
import torch
from research_helpers import compute_logits, make_support

from handful import ProtoNet


def test_probabilities_match_squared_distance_and_linear_forms():
    support = make_support(torch.randn(6, 5), [0, 1, 2] * 2)
    queries = torch.randn(1, 7, 5).double()
    prototypes = (support.x[0, :3] + support.x[0, 3:]) / 2
    linear = 2 * queries @ prototypes.T - prototypes.square().sum(1)
    probabilities = compute_logits(ProtoNet(), support, queries).softmax(2)
    torch.testing.assert_close(probabilities, linear.softmax(2))
    distances = (queries[:, :, None] - prototypes).square().sum(3)
    torch.testing.assert_close(probabilities, (-distances).softmax(2))


def test_prototypes_handle_unsorted_labels_and_unequal_shots():
    support = make_support([[1, 0], [9, 9], [2, 3], [6, 0]], [1, 0, 1, 1])
    torch.testing.assert_close(
        ProtoNet().adapt(support), torch.tensor([[[9, 9], [3, 1.0]]]).double()
    )


def test_soft_k_means_weights_unlabelled_rows_by_probability():
    pool = torch.tensor([[[1.0], [5.0], [9.0]]], dtype=torch.float64)
    support = replace(make_support([[0], [10]], [0, 1]), pool=pool)
    # Rows 1 and 9 have probability 1 for the nearer class; row 5 has 0.5 for each class.
    expected = [(0 + 1 + 2.5) / 2.5, (10 + 9 + 2.5) / 2.5]
    assert ProtoNet(soft_k_means=1).adapt(support).flatten().tolist() == pytest.approx(expected)
    assert ProtoNet().adapt(support).flatten().tolist() == [0, 10]
