import numpy as np
import pytest
import torch
from research_helpers import compute_logits, make_support
from sklearn import linear_model
from sklearn.utils.class_weight import compute_sample_weight

from handful import R2D2

LABELS = [0] + [1] * 3 + [2] * 8


@pytest.mark.parametrize("width", [4, 30])
def test_logits_match_scikit_learn_ridge_with_constant_feature(width):
    rows = np.random.default_rng(0).normal(size=(20, width))
    padded = np.c_[rows, np.ones(20)]
    reference = linear_model.Ridge(alpha=2, fit_intercept=False).fit(
        padded[:12], np.eye(3)[LABELS], compute_sample_weight("balanced", LABELS)
    )
    learner = R2D2(penalty=2, scale=3)
    queries = torch.tensor(rows[None, 12:])
    logits = compute_logits(learner, make_support(rows[:12], LABELS), queries)[0].detach()
    np.testing.assert_allclose(logits, 3 * reference.predict(padded[12:]), atol=1e-9)


@pytest.mark.parametrize("width", [4, 14])
def test_gradients_match_finite_differences(width):
    learner = R2D2(penalty=2).double()
    queries = torch.randn(1, 2, width).double()
    examples = torch.randn(12, width).double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, _: compute_logits(learner, make_support(x, LABELS), queries),
        (examples, learner.penalty.log_factor),
    )
