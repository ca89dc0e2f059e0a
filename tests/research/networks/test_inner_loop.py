"""The batched inner loop, compared with a per-task loop over standard torch layers."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from handful import Conv4, Episode, FirstOrderMaml, Maml, StridedConv4, Support
from handful.research.networks.patch_convolution import convolve_patches
from handful.research.networks.task_convolution import convolve_per_task


class RecurrentNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 5, batch_first=True)
        self.norm = nn.BatchNorm1d(5)
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.norm(self.lstm(x[:, 0])[0][:, -1]))


def build_conv_network(norm):
    layers = [nn.Conv2d(2, 4, 3, padding=1), norm, nn.Tanh(), nn.Conv2d(4, 4, 3, 2, groups=2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 3))


NETWORKS = {
    "batch norm": lambda: build_conv_network(nn.BatchNorm2d(4)),
    "layer norm": lambda: build_conv_network(nn.LayerNorm([4, 8, 8])),
    "group norm": lambda: build_conv_network(nn.GroupNorm(2, 4)),
    "attention": lambda: nn.Sequential(
        nn.Flatten(1, 2),
        nn.TransformerEncoderLayer(8, 2, 8, 0, "gelu", batch_first=True),
        nn.Flatten(),
        nn.Linear(128, 3),
    ),
    "lstm": RecurrentNetwork,
}


@pytest.fixture(params=NETWORKS)
def network(request):
    return NETWORKS[request.param]().double()


def create_episode(side=8):
    x = torch.randn(3, 12, 2, side, side).double()
    y = (torch.arange(12) % 3).expand(3, -1)
    return Episode(Support(x[:, :6], y[:, :6], 3), x[:, 6:], y[:, 6:])


def compute_reference_loss(network, episode, second_order, transductive):
    losses = []
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        for x, y, queries, targets in zip(
            episode.support.x, episode.support.y, episode.queries, episode.targets, strict=True
        ):
            weights = dict(network.named_parameters())
            for _ in range(2):
                loss = F.cross_entropy(functional_call(network, weights, x), y)
                gradients = torch.autograd.grad(
                    loss, [*weights.values()], create_graph=second_order
                )
                weights = {
                    k: w - 0.1 * g for (k, w), g in zip(weights.items(), gradients, strict=True)
                }
            hooks = [] if transductive else register_support_norm_hooks(network, len(x))
            logits = functional_call(
                network, weights, queries if transductive else torch.cat([x, queries])
            )
            losses.append(F.cross_entropy(logits[-len(queries) :], targets))
            for hook in hooks:
                hook.remove()
    return torch.stack(losses).mean()


def register_support_norm_hooks(network, count):
    def normalise_with_support_statistics(layer, inputs, _):
        x = inputs[0].movedim(1, -1)
        variance, mean = torch.var_mean(x[:count].flatten(0, -2), 0, correction=0)
        return ((x - mean) / (variance + layer.eps).sqrt() * layer.weight + layer.bias).movedim(
            -1, 1
        )

    norms = (nn.BatchNorm1d, nn.BatchNorm2d)
    return [
        layer.register_forward_hook(normalise_with_support_statistics)
        for layer in network.modules()
        if isinstance(layer, norms)
    ]


def compute_gradient(loss, network):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*network.parameters()])])


@pytest.mark.parametrize("transductive", [False, True])
@pytest.mark.parametrize("method", [Maml, FirstOrderMaml])
def test_meta_gradients_match_reference_loop(network, method, transductive):
    episode = create_episode()
    learner = method(network, rate=0.1, steps=2, transductive=transductive)
    batched = compute_gradient(learner.loss(episode)["main"], network)
    expected = compute_gradient(
        compute_reference_loss(network, episode, method is Maml, transductive), network
    )
    assert (batched - expected).norm() < 1e-9 * expected.norm()


@pytest.mark.parametrize("transductive", [False, True])
@pytest.mark.parametrize("backbone", [Conv4, StridedConv4])
def test_conv4_meta_gradients_match_reference_loop(backbone, transductive):
    network = nn.Sequential(backbone(2, width=4), nn.Linear(4, 3)).double()
    episode = create_episode(side=16)
    learner = Maml(network, rate=0.1, steps=2, transductive=transductive)
    batched = compute_gradient(learner.loss(episode)["main"], network)
    for layer in network.modules():
        layer.track_running_stats = False  # Disables the fused stem in the reference.
    expected = compute_gradient(
        compute_reference_loss(network, episode, True, transductive), network
    )
    assert (batched - expected).norm() < 1e-9 * expected.norm()


def test_meta_gradients_match_finite_differences(network):
    episode = create_episode()
    learner = Maml(network, rate=0.1, steps=2)
    start = nn.utils.parameters_to_vector(network.parameters()).detach()
    direction = F.normalize(torch.randn_like(start), dim=0)
    directional_derivative = compute_gradient(learner.loss(episode)["main"], network) @ direction

    def compute_loss_at(offset):
        nn.utils.vector_to_parameters(start + offset * direction, network.parameters())
        return learner.loss(episode)["main"].item()

    assert (compute_loss_at(1e-5) - compute_loss_at(-1e-5)) / 2e-5 == pytest.approx(
        directional_derivative.item(), rel=1e-6
    )


def test_vmap_runs_network_once_for_all_tasks():
    network = build_conv_network(nn.Identity()).double()
    calls = []
    network.register_forward_hook(lambda *_: calls.append(1))
    Maml(network, steps=1).loss(create_episode())
    assert len(calls) == 2  # The supports, and the queries.


def test_adapt_ignores_running_statistics():
    learner = Maml(build_conv_network(nn.BatchNorm2d(4)).double()).eval()
    episode = create_episode()
    perturbed = copy.deepcopy(learner)
    perturbed.backbone[1].running_mean += 5
    with torch.no_grad():
        first, second = (
            m.predict(m.adapt(episode.support), episode.queries) for m in (learner, perturbed)
        )
    assert torch.equal(first, second)


def test_adapt_updates_weights_under_no_grad():
    learner = Maml(build_conv_network(nn.BatchNorm2d(4)).double()).eval()
    episode = create_episode()
    with torch.no_grad():
        adapted = learner.predict(learner.adapt(episode.support), episode.queries)
        learner.test_steps = 0
        unadapted = learner.predict(learner.adapt(episode.support), episode.queries)
    assert not torch.allclose(adapted, unadapted)


def test_frozen_weights_do_not_adapt():
    learner = Maml(nn.Sequential(nn.Flatten(), nn.Linear(128, 4)).requires_grad_(False), (4,), 3)
    assert set(learner.double().adapt(create_episode().support).weights) == {
        "classifier.weight",
        "classifier.bias",
    }


@pytest.mark.parametrize(
    "geometry", [(1, 0, 1, 1), (2, 1, 1, 2), ((2, 1), (0, 2), 2, 1), (1, "same", 1, 1)]
)
def test_task_convolution_matches_conv2d_to_second_order(geometry):
    x = torch.randn(2, 1, 2, 5, 5, dtype=torch.float64, requires_grad=True)
    weights = torch.randn(2, 2, 2 // geometry[3], 3, 3, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(2, dtype=torch.float64)
    convolve = torch.vmap(lambda x, weights: convolve_per_task(x, weights, bias, *geometry))
    expected = [F.conv2d(x[e], weights[e], bias, *geometry) for e in range(2)]
    torch.testing.assert_close(convolve(x, weights), torch.stack(expected))
    assert torch.autograd.gradcheck(convolve, (x, weights), fast_mode=True)
    assert torch.autograd.gradgradcheck(convolve, (x, weights), fast_mode=True)


@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (1, 1), (2, 1)])
def test_patch_convolution_matches_conv2d_to_second_order(stride, padding):
    shapes = [(2, 2, 2, 5, 4), (2, 3, 2, 3, 3), (2, 3)]
    factors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    convolve = partial(convolve_patches, stride=stride, padding=padding)
    expected = [
        F.conv2d(*task_factors, stride, padding) for task_factors in zip(*factors, strict=True)
    ]
    torch.testing.assert_close(convolve(*factors), torch.stack(expected))
    assert torch.autograd.gradcheck(convolve, factors, fast_mode=True)
    assert torch.autograd.gradgradcheck(convolve, factors, fast_mode=True)


def test_mixed_precision_applies_only_to_conv_blocks():
    episode = create_episode(side=28).map_inputs(torch.Tensor.float)
    conv_network = nn.Sequential(StridedConv4(2, width=16), nn.Linear(16, 3))
    for network, exact in (
        (conv_network, False),
        (nn.Sequential(nn.Flatten(), nn.Linear(1568, 3)), True),
    ):
        gradients = []
        for use_bfloat16 in (False, True):
            with torch.autocast("cpu", enabled=use_bfloat16):
                loss = Maml(network, rate=0.01).loss(episode)["main"]
            gradients.append(compute_gradient(loss, network))
        assert torch.equal(*gradients) == exact
        assert F.cosine_similarity(*gradients, dim=0) > 0.9
