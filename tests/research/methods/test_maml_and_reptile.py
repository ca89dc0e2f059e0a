"""MAML, first-order MAML and Reptile, and how their meta-gradients relate."""

import copy
from itertools import permutations

import pytest
import torch
from research_helpers import compute_logits, make_gaussian_clusters, make_pattern_images
from torch import nn

from handful import (
    Episode,
    EpisodeSampler,
    FirstOrderMaml,
    Maml,
    Mlp,
    Reptile,
    Schedule,
    Sinusoids,
    StridedConv4,
    Support,
    evaluate,
    train,
)
from handful.research.episodes.ops import get_fixed_permutation
from handful.research.methods.reptile import build_mini_batches
from handful.research.networks.gradient_based import compute_row_losses
from handful.research.networks.inner_loop import flatten_weights
from handful.utils.errors import SettingError


def compute_meta_gradient(learner, episode):
    weights = [*learner.get_initial_weights().values()]
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(learner.loss(episode)["main"], weights)]
    )


def test_meta_gradients_match_closed_form_on_quadratic():
    """The support's loss is w^2, and the query's w^2 / 2."""
    line = nn.Linear(1, 1, bias=False)
    one = torch.ones(1, 1, 1)
    nn.init.ones_(line.weight)
    episode = Episode(Support(one, 0 * one, 1), one / 2**0.5, 0 * one)
    learners = (
        Maml(line, rate=0.1),
        FirstOrderMaml(line, rate=0.1),
        Reptile(line, rate=0.1, optimiser="sgd", steps=1),
    )
    assert [compute_meta_gradient(m, episode).item() for m in learners] == pytest.approx(
        [0.64, 0.8, 0.2]
    )


def test_meta_gradients_match_taylor_expansion():
    """Each is c1 * mean(g1, g2) - c2 * rate * grad(g1 . g2 / 2) for batch gradients g1, g2."""
    network = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    rate = 1e-5
    x = torch.randn(2, 1, 1, 2).double()
    y = torch.randn(2, 1, 1, 1).double()

    def compute_gradient(value):
        gradients = torch.autograd.grad(value, [*network.parameters()], create_graph=True)
        return torch.cat([tensor.flatten() for tensor in gradients])

    first, second = (
        compute_gradient(compute_row_losses(network(x[i]), y[i]).sum()) for i in range(2)
    )
    mean = (first + second) / 2
    agreement = compute_gradient(first @ second / 2)
    orders = list(permutations(range(2)))
    episodes = [Episode(Support(x[a], y[a], 1), x[b], y[b]) for a, b in orders]
    joint_episodes = [
        Episode(Support(torch.cat([x[a], x[b]], 1), torch.cat([y[a], y[b]], 1), 1), x[a], y[a])
        for a, b in orders
    ]
    reptile = Reptile(network, rate=rate, optimiser="sgd", steps=2, batch=1)
    for learner, tasks, unit, c1, c2 in [
        (Maml(network, rate=rate), episodes, 1, 1, 2),
        (FirstOrderMaml(network, rate=rate), episodes, 1, 1, 1),
        (reptile, joint_episodes, rate, 2, 1),
    ]:
        expected = sum(compute_meta_gradient(learner, task) for task in tasks) / 2 / unit
        assert ((c1 * mean - expected) / rate - c2 * agreement).norm() < 1e-2 * agreement.norm()


def test_reptile_single_step_equals_sgd():
    network = nn.Linear(16, 5)
    sampler = EpisodeSampler(make_gaussian_clusters())
    reference = copy.deepcopy(network)
    support = sampler.sample(range(1)).support
    nn.functional.cross_entropy(reference(support.x[0]), support.y[0]).backward()
    torch.optim.SGD(reference.parameters(), 0.5 * 0.2).step()
    schedule = Schedule(steps=1, optimiser="sgd", momentum=0, learning_rate=0.5)
    train(Reptile(network, rate=0.2, optimiser="sgd", steps=1), sampler, schedule, device="cpu")
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_reptile_inner_adam_state_persists_across_tasks():
    network = nn.Linear(16, 5).double()
    sampler = EpisodeSampler(make_gaussian_clusters(), shots=2)
    learner = Reptile(network, rate=0.01, steps=2, batch=5)
    reference = copy.deepcopy(network)
    adam = torch.optim.Adam(reference.parameters(), 0.01, (0.0, 0.999))
    for task in range(2):
        support = sampler.sample(range(task, task + 1)).map_inputs(torch.Tensor.double).support
        reference.load_state_dict(network.state_dict())
        for rows in get_fixed_permutation(10, support.x.device).split(5):
            adam.zero_grad()
            nn.functional.cross_entropy(
                reference(support.x[0, rows]), support.y[0, rows]
            ).backward()
            adam.step()
        expected = flatten_weights(dict(reference.named_parameters()))
        torch.testing.assert_close(
            flatten_weights(learner.adapt_weights(support)), expected, atol=1e-4, rtol=0
        )


def test_reptile_evaluation_is_stateless():
    learner = Reptile(nn.Linear(16, 5), test_steps=5).eval()
    sampler = EpisodeSampler(make_gaussian_clusters())
    first = sampler.sample(range(1))
    second = sampler.sample(range(1, 2))
    expected = compute_logits(learner, second.support, second.queries)
    compute_logits(learner, first.support, first.queries)
    assert torch.equal(compute_logits(learner, second.support, second.queries), expected)


def test_adapt_rejects_network_with_wrong_output_count():
    with pytest.raises(SettingError, match="fixed head for 3 classes, but was given 5"):
        Maml(nn.Linear(16, 3)).adapt(
            EpisodeSampler(make_gaussian_clusters()).sample(range(1)).support
        )


def test_sinusoid_targets_match_formula():
    episode = Sinusoids(oracle=True).sample(range(500))
    x, amplitude, phase = episode.queries.unbind(2)
    torch.testing.assert_close(episode.targets[..., 0], amplitude * (x - phase).sin())
    ranges = [bound.item() for tensor in (x, amplitude, phase) for bound in tensor.aminmax()]
    assert ranges == pytest.approx([-5, 5, 0.1, 5, 0, torch.pi], abs=0.05)
    assert torch.equal(episode.support.x[:, 0, 1:], episode.queries[:, 0, 1:])


def test_sinusoid_test_split_differs_from_training_split():
    training_targets = Sinusoids().sample(range(5)).targets
    assert not torch.equal(Sinusoids(part="test").sample(range(5)).targets, training_targets)


def test_maml_outperforms_pretraining_on_sinusoids():
    errors = []
    for steps in (1, 0):
        learner = Maml(Mlp(1), (40,), 1, rate=0.01, steps=steps, test_steps=5)
        train(learner, Sinusoids(), Schedule(steps=250, tasks=10, learning_rate=1e-2), device="cpu")
        errors.append(evaluate(learner, Sinusoids(part="test"), 200, "cpu"))
    assert errors[0].measure == "squared_error"
    assert errors[0].mean < 0.6 * errors[1].mean


def test_evaluate_reports_diverged_tasks_separately(caplog):
    learner = Maml(Mlp(1), (40,), 1, rate=1e-3)
    learner.mark_trained()
    assert evaluate(learner, Sinusoids(), 50).metrics == {}
    learner.rate = 0.3
    learner.test_steps = 10
    scores = evaluate(learner, Sinusoids(), 50)
    diverged = ~(scores.per_episode < 4000)
    assert 0 < scores.metrics["diverged"] == diverged.sum() < 50
    assert scores.metrics["error_of_the_rest"] == pytest.approx(
        scores.per_episode[~diverged].mean()
    )
    assert f"diverged in {diverged.sum()} of 50 tasks" in caplog.text


def test_adapt_norm_false_trains_batch_norm_in_outer_loop_only():
    model = FirstOrderMaml(StridedConv4(1, width=4), (4,), adapt_norm=False)
    episode = EpisodeSampler(make_pattern_images(), queries=2).sample(range(2))
    assert {name.split(".")[-2] for name in model.adapt(episode.support).weights} == {
        "conv",
        "classifier",
    }
    model.loss(episode)["main"].backward()
    assert all(block.norm.bias.grad.any() for block in model.backbone)


def test_classifier_std_sets_initial_weight_scale():
    weights = Maml(nn.Identity(), (2000,), classifier_std=0.5).classifier.weight
    assert weights.std().item() == pytest.approx(0.5, rel=0.05)


def test_reptile_mini_batches_reshuffle_each_epoch():
    epochs = build_mini_batches(12, 4, 9, torch.device("cpu")).view(3, 12)
    assert epochs.sort(1).values.tolist() == [list(range(12))] * 3
    assert len(epochs.unique(dim=0)) == 3


def test_strided_conv4_flatten_returns_unpooled_features():
    network = StridedConv4(1, flatten=True).eval()
    images = torch.rand(2, 1, 28, 28)
    features = network(images)
    network.flatten = False
    torch.testing.assert_close(features.view(2, 64, 4).mean(2), network(images))
