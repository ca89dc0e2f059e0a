import pytest
import torch
import torch.nn.functional as F

from handful import Conv4, Conv4Spatial, WideResNet12
from handful.research.networks.wide_resnet12 import drop_blocks


def test_parameter_count_and_output_shapes_match_paper():
    with torch.device("meta"):
        images = torch.empty(2, 3, 84, 84)
        assert sum(parameter.numel() for parameter in WideResNet12().parameters()) == 12_424_320
        assert WideResNet12(output="flat").eval()(images).shape == (2, 16_000)
        assert WideResNet12(output="maps", pools=3).eval()(images).shape == (2, 640, 10, 10)


def test_pooling_commutes_with_activation():
    block = WideResNet12(width=4).eval().blocks[0]
    x = torch.randn(2, 3, 8, 8)
    expected = F.max_pool2d(F.leaky_relu(block.layers(x) + block.shortcut(x), 0.1), 2)
    torch.testing.assert_close(block(x), expected)


def test_dropblock_zeroes_squares_and_preserves_mean():
    maps = drop_blocks(torch.ones(50, 20, 10, 10), torch.tensor(0.1), 3)
    dropped = (maps == 0).float()
    whole_squares = F.pad((F.avg_pool2d(dropped, 3, 1) == 1).float(), [2] * 4)
    assert F.max_pool2d(whole_squares, 3, 1).equal(dropped)
    assert dropped.mean().item() == pytest.approx(0.1, abs=0.015)
    assert maps.mean().item() == pytest.approx(1, abs=1e-4)


def test_dropblock_rate_increases_with_batch_count():
    block = WideResNet12(width=4, drop=0.2).blocks[3]
    x = torch.randn(50, 20, 4, 4)
    drop_fractions = []
    for batches in (0, 20_000, 100_000):
        block.shortcut[1].num_batches_tracked.fill_(batches)
        drop_fractions.append((block(x) == 0).float().mean().item())
    assert drop_fractions == pytest.approx([0, 0.1, 0.2], abs=0.03)


def test_dropblock_is_disabled_in_evaluation():
    block = WideResNet12(width=4, drop=0.2).blocks[3].eval()
    block.shortcut[1].num_batches_tracked.fill_(100_000)
    assert block(torch.randn(50, 20, 4, 4)).all()


def test_conv4_spatial_matches_conv4_before_last_pooling():
    conv4 = Conv4(width=8).eval()
    spatial = Conv4Spatial(width=8).eval()
    images = torch.randn(2, 3, 32, 32)
    spatial.load_state_dict(conv4.blocks.state_dict())
    torch.testing.assert_close(F.max_pool2d(spatial(images), 2).flatten(1), conv4(images))
