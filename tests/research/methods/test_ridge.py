import numpy as np
import pytest
import torch
from research_helpers import compute_logits, make_gaussian_clusters, make_support
from sklearn import linear_model
from sklearn.preprocessing import normalize
from sklearn.utils.class_weight import compute_sample_weight

from handful import FewShotClassifier, Ridge
from handful.heads.solvers.ridge import compute_ridge_logits, fit_ridge

UNEQUAL_LABELS = [0] + [1] * 3 + [2] * 20


@pytest.mark.parametrize("width", [4, 50])
@pytest.mark.parametrize("labels", [[0, 1, 2] * 8, UNEQUAL_LABELS])
def test_logits_match_scikit_learn_up_to_class_offset(width, labels):
    generator = np.random.default_rng(0)
    examples = generator.normal(size=(24, width))
    queries = generator.normal(size=(9, width))
    reference = linear_model.Ridge(alpha=0.1).fit(
        normalize(examples), np.eye(3)[labels], compute_sample_weight("balanced", labels)
    )
    logits = compute_logits(Ridge(), make_support(examples, labels), torch.tensor(queries)[None])[0]
    offsets = logits.numpy() / Ridge().scale + 1 / 3 - reference.predict(normalize(queries))
    np.testing.assert_allclose(offsets - offsets[0] * (labels is UNEQUAL_LABELS), 0, atol=1e-9)
    numpy_logits = compute_ridge_logits(np, fit_ridge(np, examples, np.eye(3)[labels]), queries)
    np.testing.assert_allclose(numpy_logits, logits, atol=1e-9)


@pytest.mark.parametrize("method", ["ridge", "kernel-ridge"])
def test_predictions_are_balanced_with_single_example_class(method):
    class_fractions = []
    for seed in range(20):
        data = make_gaussian_clusters(
            class_count=3, class_size=60, feature_count=300, noise=3, seed=seed
        )
        rows = [0, 60, 61, 62, *range(120, 140)]
        unseen = data.x[torch.arange(180) % 60 >= 20]
        model = FewShotClassifier(None, method).fit(data.x[rows], UNEQUAL_LABELS)
        class_fractions.append(np.bincount(model.predict(unseen), minlength=3) / len(unseen))
    np.testing.assert_allclose(np.mean(class_fractions, 0), 1 / 3, atol=0.12)
