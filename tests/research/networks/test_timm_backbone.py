import json

import pytest
import safetensors.torch
import timm
import torch
from research_helpers import TINY_BACKBONE, load_best_weights

from handful import Preprocessing, Run, TimmBackbone
from handful.encoders.weights import get_manual_weights_path
from handful.research.episodes.labelled import scale_pixels
from handful.research.networks import timm_models
from handful.utils.errors import InputError, SettingError

RGB_PREPROCESSING = Preprocessing(32, mean=(0.5, 0.4, 0.3), std=(0.25, 0.2, 0.3))
INVERTED_GREY_PREPROCESSING = Preprocessing(32, mean=(1.0,), std=(-1.0,))


@pytest.fixture
def pretrained_network():
    """A random network, saved at the path for manually installed weights."""
    network = timm.create_model(TINY_BACKBONE)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    get_manual_weights_path(TINY_BACKBONE).parent.mkdir()
    safetensors.torch.save_file(network.state_dict(), get_manual_weights_path(TINY_BACKBONE))
    return network.eval()


@pytest.mark.parametrize("preprocessing", [RGB_PREPROCESSING, INVERTED_GREY_PREPROCESSING])
def test_inputs_are_converted_to_pretraining_normalisation(pretrained_network, preprocessing):
    pixels = torch.randint(256, (2, *preprocessing.shape), dtype=torch.uint8)
    mean, std = (torch.tensor(pretrained_network.pretrained_cfg[key]) for key in ("mean", "std"))
    colour = ((pixels.expand(-1, -1, -1, 3) / 255 - mean) / std).permute(0, 3, 1, 2)
    expected = pretrained_network.forward_head(
        pretrained_network.forward_features(colour), pre_logits=True
    )
    actual = TimmBackbone(preprocessing, model=TINY_BACKBONE).eval()(
        scale_pixels(pixels, preprocessing)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "shape"), [("test_resnet", (96, 1, 1)), ("test_vit", (64, 2, 2))]
)
def test_maps_option_returns_feature_maps(model, shape):
    backbone = TimmBackbone(RGB_PREPROCESSING, model=model, pretrained=False, maps=True).eval()
    assert backbone(torch.rand(2, 3, 32, 32)).shape[1:] == shape


@pytest.mark.parametrize("name", ["resnet81", "resnet18.nobody", "hf-hub:timm/resnet18.a1_in1k"])
def test_unknown_model_name_is_rejected(name):
    with pytest.raises(SettingError, match="Unknown timm model"):
        TimmBackbone(RGB_PREPROCESSING, model=name)


def test_corrupt_weights_raise_input_error(pretrained_network):
    get_manual_weights_path(TINY_BACKBONE).write_bytes(b"cut short")
    with pytest.raises(InputError, match="is damaged"):
        TimmBackbone(RGB_PREPROCESSING, model=TINY_BACKBONE)


@pytest.mark.parametrize("method", ["protonet", "meta-sgd"])
def test_run_fine_tunes_and_reloads_without_pretrained_weights(
    pretrained_network, train, handful, tmp_path, monkeypatch, method
):
    changes = {"backbone.pretrained": True, "method.name": method, "train.steps": 2}
    result = train(recipe="meta-baseline-folder", changes=changes)
    assert result.status == 0, result.err
    change = (
        load_best_weights(tmp_path / "run")["backbone.network.conv1.0.weight"]
        - pretrained_network.conv1[0].weight
    )
    assert 0 < change.abs().max() < 0.01
    monkeypatch.setattr(timm_models, "find_weights", None)
    assert Run.open(tmp_path / "run").recipe.backbone.options["pretrained"]
    out = handful("evaluate", tmp_path / "run", "--queries=3", "--episodes=5", "--json").out
    assert json.loads(out)[0]["method"] == method
