import copy

import pytest
import torch
from torch import nn

from handful import Conv4
from handful.research.networks import fused_stem
from handful.research.networks.conv4 import ConvBlock


@pytest.mark.parametrize(
    ("channels", "side", "features"), [(1, 28, 64), (3, 32, 256), (3, 84, 1600)]
)
def test_feature_count_matches_input_size(channels, side, features):
    assert Conv4(channels)(torch.randn(2, channels, side, side)).shape == (2, features)


def build_reference_network(network):
    blocks = copy.deepcopy(network).blocks
    layers = [(block.conv, block.norm, nn.ReLU(), nn.MaxPool2d(2)) for block in blocks]
    return nn.Sequential(*(layer for block in layers for layer in block), nn.Flatten())


@pytest.mark.parametrize(("channels", "size"), [(1, (28, 28)), (3, (32, 18)), (3, (17, 17))])
def test_outputs_gradients_and_statistics_match_standard_layers(channels, size, monkeypatch):
    monkeypatch.setattr(fused_stem, "_WINDOWS_PER_CHUNK", 500)
    network = Conv4(channels, width=8).double()
    nn.init.normal_(network.blocks[0].norm.weight)  # Negative gains turn maxima into minima.
    nn.init.normal_(network.blocks[0].norm.bias)
    reference = build_reference_network(network)
    images = torch.randn(6, channels, *size, dtype=torch.float64) + 1
    images[:, :, :9] = 0.3  # A flat region, where the corners of a window tie.
    results = []
    for model in (network, reference):
        features = model(images)
        features.square().sum().backward()
        gradients = [weights.grad for weights in model.parameters()]
        results.append([features, *gradients, *model.buffers(), model.eval()(images)])
    torch.testing.assert_close(*results)


def test_fused_stem_supports_zero_padding():
    block = ConvBlock(1, 8, padding=0).double()
    images = torch.randn(5, 1, 28, 28).double()
    torch.testing.assert_close(block(images), block.activate(block.norm(block.conv(images))))


def test_bfloat16_gradient_direction_matches_float32():
    block = Conv4(1).blocks[0]
    images = torch.randn(8, 1, 28, 28)
    gradients = []
    for use_bfloat16 in (False, True):
        with torch.autocast("cpu", enabled=use_bfloat16):
            loss = block(images).float().square().mean()
        gradients.append(torch.autograd.grad(loss, block.conv.weight)[0].flatten())
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
