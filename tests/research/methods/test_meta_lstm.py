import math
from dataclasses import replace

import pytest
import torch
from research_helpers import make_gaussian_clusters, make_pattern_images
from torch import nn

from benchmarks.speed.baseline_recurrent import use_reference_recurrence
from handful import Conv4, EpisodeSampler, Maml, MetaLstm
from handful.research.methods.meta_lstm import encode_magnitude_and_sign
from handful.research.networks import coordinate_lstm
from handful.research.networks.grouped_conv4 import supports_grouped_conv4
from handful.utils.errors import SettingError


@pytest.fixture
def episode():
    return EpisodeSampler(make_gaussian_clusters()).sample(range(3)).map_inputs(torch.Tensor.double)


def test_constant_gates_reduce_to_sgd(episode):
    network = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 5))
    learner = MetaLstm(network, steps=3).double()
    with torch.no_grad():
        learner.gates.weight.zero_()
        learner.feedback.zero_()
        learner.gates.bias.copy_(torch.tensor([50, math.log(0.2 / 0.8)], dtype=torch.float64))
    expected = Maml(network, rate=0.2, steps=3).adapt_weights(episode.support)
    torch.testing.assert_close(learner.adapt_weights(episode.support), expected)


def test_magnitude_and_sign_encoding_is_finite_and_continuous():
    edge = math.exp(-10)
    x = torch.tensor(
        [0, edge / 2, edge * (1 - 1e-9), edge * (1 + 1e-9), -math.e], dtype=torch.float64
    )
    magnitude, sign = encode_magnitude_and_sign(x)
    assert magnitude.tolist() == pytest.approx([-1, -1, -1, -1, 0.1])
    assert sign.tolist() == pytest.approx([0, 0.5, 1, 1, -1])


def test_loss_gradient_reaches_all_parameters(episode):
    learner = MetaLstm(nn.Linear(16, 5), steps=2).double()
    learner.loss(episode)["main"].backward()
    assert all(tensor.grad.abs().sum() > 0 for tensor in learner.parameters())
    assert (learner.gates.weight.grad.abs().sum(1) > 0).all()


def test_gate_biases_start_in_expected_range():
    forget, step = MetaLstm(nn.Linear(16, 5)).gates.bias.tolist()
    assert 4 <= forget <= 5
    assert -5 <= step <= -4


def test_coordinate_lstm_matches_torch_lstm():
    layer = nn.Linear(4 + 3, 4 * 3)
    lstm = nn.LSTM(4, 3)
    with torch.no_grad():  # torch orders the candidate third; `step_lstm`, last.
        order = [*range(6), 9, 10, 11, 6, 7, 8]
        layer.weight.copy_(torch.cat([lstm.weight_ih_l0, lstm.weight_hh_l0], 1)[order])
        layer.bias.copy_((lstm.bias_ih_l0 + lstm.bias_hh_l0)[order])
    reader = coordinate_lstm.CoordinateLstm(layer, torch.eye(3), 5)
    x = torch.randn(3, 5, 4)
    torch.testing.assert_close(torch.stack([reader.step(item.T).T for item in x]), lstm(x)[0])


def create_conv4_case(side=16, tasks=2, **options):
    """Return a learner with large gate weights and an episode with unequal class sizes."""
    data = make_pattern_images(image_size=side)
    backbone = Conv4(data.x.shape[1], width=4)
    learner = MetaLstm(backbone, (4 * (side // 16) ** 2,), 3, steps=3, hidden=5, **options)
    for tensor in (*learner.reader.parameters(), learner.gates.weight, learner.feedback):
        nn.init.uniform_(tensor, -0.5, 0.5)
    episode = EpisodeSampler(data, ways=3, shots=2, queries=2).sample(range(tasks))
    support = replace(episode.support, x=episode.support.x[:, 1:], y=episode.support.y[:, 1:])
    return learner, replace(episode, support=support)


def compute_loss_and_gradients(learner, episode, use_bfloat16=False):
    with torch.autocast("cpu", torch.bfloat16, use_bfloat16):
        loss = learner.loss(episode)["main"]
    return loss, torch.autograd.grad(loss, list(learner.parameters()))


@pytest.mark.parametrize("options", [{}, {"transductive": True}, {"side": 32, "tasks": 1}])
def test_optimised_kernels_match_reference(monkeypatch, options):
    monkeypatch.setattr(coordinate_lstm, "_SEQUENCES_PER_CHUNK", 160)
    learner, episode = create_conv4_case(**options)
    learner = learner.double()
    episode = episode.map_inputs(torch.Tensor.double)
    assert supports_grouped_conv4(learner)
    with use_reference_recurrence():
        expected = compute_loss_and_gradients(learner, episode)
    torch.testing.assert_close(compute_loss_and_gradients(learner, episode), expected)


def test_coordinate_lstm_mixed_precision_matches_float32():
    learner = MetaLstm(nn.Linear(1, 1))
    x = torch.rand(4, 4, 300)
    parameters = [*learner.reader.parameters(), learner.gates.weight]
    results = []
    for use_bfloat16 in (False, True):
        with torch.autocast("cpu", torch.bfloat16, use_bfloat16):
            reader = coordinate_lstm.CoordinateLstm(learner.reader, parameters[-1][:, :-1], 300)
            outputs = torch.stack([reader.step(item) for item in x])
        results.append([outputs, *torch.autograd.grad(outputs.sum(), parameters)])
    for exact, mixed in zip(*results, strict=True):
        assert 0 < (mixed - exact).norm() < 0.03 * exact.norm()


def test_mixed_precision_preserves_loss_and_gradient_direction():
    """Individual entries may differ: rounding changes which pixels max pooling selects."""
    learner, episode = create_conv4_case()
    exact, mixed = (
        compute_loss_and_gradients(learner, episode, use_bfloat16) for use_bfloat16 in (False, True)
    )
    torch.testing.assert_close(mixed[0], exact[0], rtol=0.01, atol=0)
    flat = (torch.cat([tensor.flatten() for tensor in item[1]]) for item in (exact, mixed))
    assert torch.cosine_similarity(*flat, 0) > 0.95


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.blocks[0].requires_grad_(False),
        lambda network: network.blocks.append(nn.Tanh()),
        lambda network: network.blocks[1].register_forward_hook(lambda *_: None),
        lambda network: setattr(network, "grid", 1),
    ],
)
def test_modified_conv4_falls_back_to_generic_path(change):
    learner, episode = create_conv4_case()
    change(learner.backbone)
    assert not supports_grouped_conv4(learner)
    assert learner.loss(episode)["main"].isfinite()


def test_grouped_conv4_rejects_wrong_way_count():
    learner, episode = create_conv4_case()
    with pytest.raises(SettingError, match="fixed head for 3 classes"):
        learner.adapt(replace(episode.support, ways=4))
