import pytest
import torch
from research_helpers import compute_logits

from handful import Episode, ZeroShotRelation
from handful.research.episodes.attributes import build_attribute_support
from handful.research.evaluation.generalised import compute_generalised_scores


def create_model(**options):
    torch.manual_seed(0)
    return ZeroShotRelation((6,), 4, attribute_hidden=9, relation_hidden=7, **options).double()


def test_factorised_relation_module_matches_concatenation():
    learner = create_model()
    attributes = torch.rand(3, 4).double()
    queries = torch.randn(5, 6).double()
    pairs = torch.cat(torch.broadcast_tensors(learner.describe(attributes), queries[:, None]), 2)
    expected = learner.score(learner.compare(pairs).relu())[..., 0]
    actual = compute_logits(learner, build_attribute_support(attributes), queries[None])
    torch.testing.assert_close(actual[0], expected)


def test_weight_decay_applies_only_to_attribute_network():
    support = build_attribute_support(torch.rand(3, 4).double())
    episode = Episode(support, torch.randn(1, 3, 6).double(), support.y)
    undecayed = create_model(weight_decay=0)
    decayed = create_model(weight_decay=0.1)
    for learner in (undecayed, decayed):
        learner.loss(episode)["main"].backward()
    for (name, weights), other in zip(
        decayed.named_parameters(), undecayed.parameters(), strict=True
    ):
        expected = 0.1 * weights * name.startswith("describe")
        torch.testing.assert_close(weights.grad - other.grad, expected)


def test_standardisation_is_scale_invariant_with_constant_column():
    attributes = torch.rand(5, 4).double()
    features = torch.randn(20, 6).double()
    attributes[:, 0] = 0.1
    results = []
    for table in (attributes, attributes * torch.tensor([1, 1000, 1, 0.01])):
        learner = create_model()
        learner.set_statistics(features, table)
        results.append(compute_logits(learner, build_attribute_support(table), features[None]))
    torch.testing.assert_close(*results)


def test_generalised_scores_are_macro_averaged():
    targets = torch.tensor([0, 0, 0, 0, 1, 2, 2, 3, 3, 3])
    predictions = torch.tensor([0, 0, 0, 2, 0, 2, 1, 3, 3, 3])
    is_base = torch.tensor([True, True, False, False])
    scores = compute_generalised_scores(predictions, targets, is_base, False, 0)
    assert scores.metrics == pytest.approx({"base": 0.375, "novel": 0.75, "H": 0.5})
    assert scores.accuracy == pytest.approx(0.5625)
    assert (
        compute_generalised_scores((targets + 1) % 4, targets, is_base, False, 0).metrics["H"] == 0
    )
