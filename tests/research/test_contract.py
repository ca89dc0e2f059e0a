"""Invariants of every registered method. Exemptions depend on traits, never on names.

test_contract_learning.py has the checks that need a converged model.
"""

import copy
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
from contract_helpers import DATA, METHOD_NAMES, SAMPLER, build_method
from research_helpers import compute_logits, make_gaussian_clusters, make_support

from handful import EpisodeSampler, FewShotClassifier, Schedule, Support, evaluate, train
from handful.registry import METHODS, MethodChoice
from handful.research.adapters.learner_head import LearnerHead
from handful.utils.errors import SettingError, TrainingDiverged


@pytest.fixture(scope="module", params=METHOD_NAMES)
def method_name(request):
    return request.param


@pytest.fixture(scope="module")
def trained_learner(method_name):
    """A learner after three steps, so that no parameter or statistic has its initial value."""
    torch.manual_seed(0)
    learner = build_method(method_name)
    schedule = Schedule(steps=3, tasks=2, learning_rate=1e-2, precision="float32")
    train(learner, SAMPLER, schedule, device="cpu")
    return learner


@pytest.fixture
def learner(trained_learner):
    return copy.deepcopy(trained_learner).double()


@pytest.fixture
def episode():
    return SAMPLER.sample(range(1000, 1002)).map_inputs(torch.Tensor.double)


def test_evaluate_rejects_untrained_learner_that_needs_training(method_name):
    learner = build_method(method_name)
    with pytest.raises(SettingError) if learner.traits.needs_training else nullcontext():
        evaluate(learner, SAMPLER, 2, "cpu")


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_divergence_stops_training_and_restores_finite_weights(method_name, optimiser):
    learner = build_method(method_name)
    with pytest.raises(TrainingDiverged, match=r"at step \d"):
        train(learner, SAMPLER, Schedule(steps=50, learning_rate=1000, optimiser=optimiser))
    assert all(weights.abs().max() < 1000 for weights in learner.parameters())


def test_logits_are_equivariant_to_label_permutation(learner, episode):
    if learner.traits.fixed_ways:
        pytest.skip("A fixed head's outputs are not interchangeable.")
    order = torch.tensor([2, 0, 1])
    relabelled = Support(episode.support.x, order[episode.support.y], 3)
    expected = compute_logits(learner, episode.support, episode.queries)
    torch.testing.assert_close(
        compute_logits(learner, relabelled, episode.queries)[..., order], expected
    )


def test_logits_are_equivariant_to_query_permutation(learner, episode):
    order = torch.randperm(12)
    expected = compute_logits(learner, episode.support, episode.queries)[:, order]
    shuffled = compute_logits(learner, episode.support, episode.queries[:, order])
    torch.testing.assert_close(shuffled, expected)


def test_transductive_trait_matches_dependence_on_other_queries(learner, episode):
    batched_logits = compute_logits(learner, episode.support, episode.queries)[:, :1]
    single_logits = compute_logits(learner, episode.support, episode.queries[:, :1])
    assert torch.allclose(single_logits, batched_logits) != learner.traits.transductive


def test_batched_logits_match_single_episode_logits(learner, episode):
    batched_logits = compute_logits(learner, episode.support, episode.queries)
    for row in range(2):
        support = Support(episode.support.x[row : row + 1], episode.support.y[row : row + 1], 3)
        single_logits = compute_logits(learner, support, episode.queries[row : row + 1])
        torch.testing.assert_close(single_logits[0], batched_logits[row])


def test_repeated_prediction_is_deterministic(learner, episode):
    state = learner.adapt(episode.support)
    first = learner.predict(state, episode.queries)
    compute_logits(learner, episode.support, episode.queries.flip(0))
    assert torch.equal(learner.explain(state, episode.queries)[0], first)


def test_evaluate_preserves_state_dict_and_training_mode(trained_learner):
    learner = copy.deepcopy(trained_learner).train()
    evaluate(learner, SAMPLER, 2, "cpu")
    torch.testing.assert_close(learner.state_dict(), trained_learner.state_dict(), rtol=0, atol=0)
    assert learner.training


def test_state_dict_round_trip_preserves_logits(learner, method_name, episode):
    weights = {key: value.contiguous() for key, value in learner.state_dict().items()}
    loaded = build_method(method_name).double().eval()
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(weights)))
    scores = (
        compute_logits(model, episode.support, episode.queries) for model in (learner, loaded)
    )
    assert torch.equal(*scores)


@pytest.mark.parametrize("ways", [2, 7])
def test_logit_count_matches_ways_unless_head_is_fixed(trained_learner, ways):
    episode = EpisodeSampler(DATA, ways, 1, 2).sample(range(2))
    expected_error = pytest.raises(
        SettingError, match=f"fixed head for 3 classes, but was given {ways}"
    )
    with expected_error if trained_learner.traits.fixed_ways else nullcontext():
        assert compute_logits(trained_learner, episode.support, episode.queries).shape == (
            2,
            2 * ways,
            ways,
        )


def test_duplicate_images_produce_finite_logits(trained_learner):
    support = Support(DATA.x[[0, 0, 0, 30, 60]][None], torch.tensor([[0, 0, 0, 1, 2]]), 3)
    assert compute_logits(trained_learner, support, DATA.x[[0, 0, 0, 0]][None]).isfinite().all()


@pytest.mark.parametrize("method", [key for key, entry in METHODS.items() if entry.head])
def test_numpy_head_matches_torch_learner(method):
    """Ensure that `evaluate` measures the classifier that `classify` uses."""
    data = make_gaussian_clusters(class_count=5, class_size=30, noise=2)
    is_support = torch.arange(150) % 30 < torch.tensor([1, 3, 5, 5, 12])[data.y]
    learner = LearnerHead.from_method(MethodChoice.from_string(method)).learner
    queries = data.x[~is_support]  # For a support row, `predict` returns the stored label instead.
    logits = compute_logits(
        learner, make_support(data.x[is_support], data.y[is_support]), queries[None].double()
    )
    labels = (
        FewShotClassifier(None, method).fit(data.x[is_support], data.y[is_support]).predict(queries)
    )
    assert labels.tolist() == logits[0].argmax(1).tolist() != data.y[~is_support].tolist()
