import copy

import pytest
import torch
from torch import nn

from handful import Conv4, ResNet12, ResNet18
from handful.research.networks.modulated_norm import apply_modulated_norm


@pytest.mark.parametrize(("width", "features"), [(64, 512), (8, 64)])
def test_resnet12_has_twelve_convolutions_and_four_shortcuts(width, features):
    network = ResNet12(width=width)
    assert network(torch.randn(2, 3, 32, 32)).shape == (2, features)
    sizes = [layer.kernel_size[0] for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    assert (sizes.count(3), sizes.count(1)) == (12, 4)


def test_film_applies_per_task_affine_after_normalisation():
    network = ResNet12(1, width=2).eval()
    images = torch.randn(6, 1, 16, 16)
    films = [
        (1 + torch.randn(2, width) / 4, torch.randn(2, width)) for width in network.film_widths
    ]
    modulated = network(images, films)
    norms = [layer[1] for block in network.blocks for layer in block.layers]
    for norm, (gamma, beta) in zip(norms, films, strict=True):
        norm.weight.detach().copy_(gamma[1])
        norm.bias.detach().copy_(beta[1])
    torch.testing.assert_close(modulated[3:], network(images[3:]))
    assert not torch.allclose(modulated[:3], network(images[:3]))


@pytest.mark.parametrize("channels", [1, 3])
def test_resnet18_returns_512_features(channels):
    assert ResNet18(channels)(torch.randn(2, channels, 64, 64)).shape == (2, 512)


def test_conv4_grid_pools_to_256_features():
    assert Conv4(grid=2)(torch.randn(2, 3, 84, 84)).shape == (2, 256)


def test_original_initialisation_matches_tadam_reference():
    torch.manual_seed(0)
    conv, norm = ResNet12(width=16, original=True).blocks[2].layers[0]
    assert conv.weight.var().item() == pytest.approx(0.1 * 2 / (9 * 64), rel=0.05)
    assert (norm.eps, norm.momentum) == (1e-3, 0.05)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(("channels", "side"), [(16, 46), (24, 39), (160, 15)])
def test_fused_modulated_norm_matches_separate_layers(channels, side, dtype, error, layout):
    torch.manual_seed(0)
    x = (3 + torch.randn(6, channels, side, side)).to(dtype, memory_format=layout)
    operands = x, 1 + torch.randn(3, channels), torch.randn(3, channels)
    output_gradient = (x - 3 + torch.randn_like(x)).contiguous(memory_format=layout)
    norm = nn.BatchNorm2d(channels)
    reference_norm = copy.deepcopy(norm).double()

    def collect_results(y, inputs, norm):
        gradients = torch.autograd.grad(
            y, [*inputs, *norm.parameters()], output_gradient.to(y.dtype)
        )
        return y, *gradients, norm.running_mean, norm.running_var

    x, gamma, beta = inputs = [tensor.double().requires_grad_() for tensor in operands]
    y = reference_norm(x) * gamma.repeat_interleave(2, 0)[..., None, None]
    expected = collect_results(
        y + beta.repeat_interleave(2, 0)[..., None, None], inputs, reference_norm
    )
    x, *film = inputs = [tensor.requires_grad_() for tensor in operands]
    y = apply_modulated_norm(x, norm, film)
    assert "TaskNorm" in y.grad_fn.name()
    for actual, reference in zip(collect_results(y, inputs, norm), expected, strict=True):
        assert (actual - reference).norm() < error * reference.norm()


def test_greyscale_shortcut_output_is_channels_last():
    maps = ResNet12(1, width=4).blocks[0].shortcut(torch.randn(2, 1, 8, 8))
    assert maps.is_contiguous(memory_format=torch.channels_last)
