"""Tests of the built-in backbones against timm's models, at a reduced width."""

import json
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import onnx
import pytest
from helpers import COLORS, TINY_ENCODER, create_color_image
from torch_reference import load_pretrained, open_torch_backend, torch

from handful.data.images.decode import load_pixels
from handful.encoders import specs
from handful.encoders.backends import loading
from handful.encoders.backends.loading import open_backend
from handful.encoders.backends.onnx import OnnxBackend, compute_min_similarity
from handful.encoders.weights import get_manual_weights_path
from handful.onnx import fixed_order
from handful.utils import extras
from handful.utils.errors import InputError, SettingError

timm = pytest.importorskip("timm")
save_file = pytest.importorskip("safetensors.torch").save_file
F = torch.nn.functional

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
REGISTERS = "vit_small_patch14_reg4_dinov2.lvd142m"
MOBILENET = "mobilenetv3_small_100.lamb_in1k"
SIGLIP = "siglip2-base-patch16-224"
VIEWS = {"mobilenet-views": MOBILENET, "dinov2-views": DINOV2, "siglip2-views": SIGLIP}
SMALL = {"embed_dim": 48, "depth": 12, "num_heads": 3}


def create_random_model(name, **arguments):
    """Create a timm model with noise on all weights, since zeros and ones would hide errors."""
    torch.manual_seed(0)
    model = timm.create_model(name, **arguments).eval()
    for key, weights in model.state_dict().items():
        if weights.is_floating_point():
            weights += torch.randn_like(weights) * (0.03 if weights.ndim == 4 else 0.1)
            weights += 0.5 * key.endswith("gamma")
    return model


def convert_to_transformers_names(model):
    """Return the weights of a SigLIP image tower under the transformers library's names."""
    state = model.state_dict()
    pool = model.attn_pool
    published = {
        "embeddings.position_embedding.weight": state["pos_embed"][0],
        "head.probe": state["attn_pool.latent"],
        "head.attention.in_proj_weight": torch.cat([pool.q.weight, pool.kv.weight]),
        "head.attention.in_proj_bias": torch.cat([pool.q.bias, pool.kv.bias]),
    }
    layers = {
        "embeddings.patch_embedding": model.patch_embed.proj,
        "post_layernorm": model.norm,
        "head.attention.out_proj": pool.proj,
        "head.layernorm": pool.norm,
        "head.mlp": pool.mlp,
    }
    for index, block in enumerate(model.blocks):
        modules = {"layer_norm1": block.norm1, "layer_norm2": block.norm2, "mlp": block.mlp}
        modules["self_attn.out_proj"] = block.attn.proj
        layers |= {f"encoder.layers.{index}.{name}": value for name, value in modules.items()}
        for kind, joined in block.attn.qkv.state_dict().items():
            for letter, value in zip("qkv", joined.chunk(3), strict=True):
                published[f"encoder.layers.{index}.self_attn.{letter}_proj.{kind}"] = value
    for name, layer in layers.items():
        published |= layer.state_dict(prefix=f"{name}.")
    tower = {f"vision_model.{name}": value.detach().clone() for name, value in published.items()}
    return tower | {"text_model.head.bias": torch.zeros(3)}


@pytest.fixture(autouse=True)
def narrow_specs(monkeypatch):
    for name, spec in specs.BACKBONE_SPECS.items():
        if "vit" in spec.timm_name:
            small = replace(spec.architecture, width=48, heads=3)
            monkeypatch.setitem(specs.BACKBONE_SPECS, name, replace(spec, architecture=small))
    monkeypatch.setattr(
        specs, "find_tower", lambda tower: get_manual_weights_path(tower.model_name)
    )


def install_random_weights(name):
    """Write random weights for `name` to the cache, and return the timm model that has them."""
    get_manual_weights_path(name).parent.mkdir(exist_ok=True)
    if name == SIGLIP:
        model = create_random_model("vit_base_patch16_siglip_224", act_layer="gelu_tanh", **SMALL)
        save_file(convert_to_transformers_names(model), get_manual_weights_path(name))
    else:
        model = create_random_model(
            name, **({} if name == MOBILENET else {"img_size": 224, **SMALL})
        )
        save_file(model.state_dict(), get_manual_weights_path(name))
    return model


def create_test_pixels(backend):
    return np.stack(
        [load_pixels(create_color_image(color), backend.preprocessing) for color in COLORS.values()]
    )


def normalize_pixels(pixels, preprocessing):
    """Convert uint8 [images, height, width, 3] to timm's normalized input."""
    scaled = (pixels / 255 - torch.tensor(preprocessing.mean)) / torch.tensor(preprocessing.std)
    return scaled.movedim(-1, 1)


@pytest.fixture
def missing_research_extra(monkeypatch):
    monkeypatch.setitem(extras.EXTRAS, "research", ("missing_module",))


@pytest.mark.parametrize("name", [DINOV2, REGISTERS, MOBILENET, SIGLIP])
def test_onnx_and_torch_backends_match_timm(name):
    model = install_random_weights(name)
    onnx_backend = open_backend(name, "cpu", "float32")
    pixels = create_test_pixels(onnx_backend)
    reference = open_torch_backend(name)
    with torch.no_grad():
        maps = model.forward_features(
            normalize_pixels(torch.tensor(pixels), onnx_backend.preprocessing)
        )
        expected = F.normalize(model.forward_head(maps, pre_logits=True))
    np.testing.assert_allclose(onnx_backend.encode(pixels), expected, atol=1e-5)
    np.testing.assert_allclose(reference.encode(pixels), expected, atol=1e-5)
    assert (onnx_backend.views, onnx_backend.weights_digest) == (
        reference.views,
        reference.weights_digest,
    )


@pytest.mark.parametrize("name", [DINOV2, REGISTERS, SIGLIP])
@pytest.mark.parametrize("size", [28, 100, 280])
def test_position_embeddings_are_resampled_as_in_timm(name, size):
    install_random_weights(name)
    onnx_backend = open_backend(f"{name}@{size}", "cpu", "float32")
    pixels = create_test_pixels(onnx_backend)
    assert pixels.shape[1] == size
    expected = open_torch_backend(f"{name}@{size}").encode(pixels)
    np.testing.assert_allclose(onnx_backend.encode(pixels), expected, atol=1e-5)


def create_tiled_pixels(backend):
    sizes = [(250, 40), (48, 32), (30, 100), (40, 120)]
    images = [
        create_color_image((60 * index, 120, 90), size=size) for index, size in enumerate(sizes)
    ]
    pixels = [load_pixels(image, backend.preprocessing) for image in images]
    assert [len(image) / backend.preprocessing.size for image in pixels] == [3, 1, 2, 1]
    return pixels


@torch.no_grad()
def compute_reference_views(name, model, tiles):
    block_outputs = {}
    for depth, block in enumerate(model.blocks, 1):
        block.register_forward_hook(
            lambda _, __, out, depth=depth: block_outputs.update({depth: out})
        )
    final_output = model.forward_features(tiles)

    def pool_extremes(tokens):
        return torch.cat([tokens.amax((0, 1)), tokens.amin((0, 1))])

    if name == "mobilenet-views":
        return {
            "mobile.spread": final_output.std((0, 2, 3), correction=0),
            "mobile.middle": block_outputs[5][:, :, 2:5, 2:5].mean((0, 2, 3)),
        }
    if name == "dinov2-views":
        return {
            "dino.class": final_output[:, 0].mean(0),
            "dino.extremes": pool_extremes(final_output[:, 1:]),
            "dino.texture": model.norm(block_outputs[9])[:, 1:].mean((0, 1)),
        }
    return {
        "siglip.pool": model.attn_pool(final_output.flatten(0, 1)[None])[0],
        "siglip.extremes": pool_extremes(F.layer_norm(block_outputs[8], (48,))),
    }


@pytest.mark.parametrize("name", VIEWS)
def test_views_are_pooled_over_all_tiles(name):
    model = install_random_weights(VIEWS[name])
    onnx_backend = open_backend(name, "cpu", "float32")
    pixels = create_tiled_pixels(onnx_backend)
    expected = []
    for image in pixels:
        tiles = normalize_pixels(
            torch.tensor(image).view(-1, 224, 224, 3), onnx_backend.preprocessing
        )
        views = compute_reference_views(name, model, tiles)
        expected.append(torch.cat([F.normalize(view, dim=0) for view in views.values()]))
    for backend in (onnx_backend, open_torch_backend(name)):
        assert backend.views == tuple((name, len(view)) for name, view in views.items())
        np.testing.assert_allclose(backend.encode(pixels), torch.stack(expected), atol=2e-5)


@pytest.mark.parametrize("name", ["mobilenet-views@100", "dinov2-views@168"])
def test_resized_views_match_between_backends(name):
    install_random_weights(VIEWS[name.partition("@")[0]])
    onnx_backend = open_backend(name, "cpu", "float32")
    pixels = create_tiled_pixels(onnx_backend)
    np.testing.assert_allclose(
        onnx_backend.encode(pixels), open_torch_backend(name).encode(pixels), atol=2e-5
    )


def test_fingerprint_depends_on_views_and_backend():
    install_random_weights(SIGLIP)
    backends = [open_backend(name, "cpu", "float32") for name in (SIGLIP, "siglip2-views")]
    backends += [open_torch_backend(SIGLIP), open_torch_backend("siglip2-views")]
    assert len({backend.fingerprint for backend in backends}) == 4


def test_similarity_is_minimum_over_views():
    exact = np.array([[1, 0, 1, 0, 1, 0]], np.float32)
    quantized = np.array([[1, 0, 0.8, 0.6, 1, 0]], np.float32)
    assert compute_min_similarity(
        quantized, exact, (("a", 2), ("b", 2), ("c", 2))
    ) == pytest.approx(0.8)


def test_smoothquant_handles_outlier_channel_without_float32():
    name = "dinov2-views"
    model = install_random_weights(DINOV2)
    with torch.no_grad():
        model.blocks[2].norm2.weight[0] *= 1000
        model.blocks[2].mlp.fc1.weight[:, 0] /= 1000
    save_file(model.state_dict(), get_manual_weights_path(DINOV2))
    onnx_backend = open_backend(name, "cpu")
    pixels = create_tiled_pixels(onnx_backend)
    assert onnx_backend.precision == "int8"
    assert onnx_backend.compute_similarity(pixels, open_torch_backend(name).encode(pixels)) > 0.99


@pytest.mark.parametrize("name", [DINOV2, SIGLIP])
def test_int8_graph_is_standard_onnx_and_matches_torch(name):
    install_random_weights(name)
    onnx_backend = open_backend(name, "cpu")
    pixels = create_test_pixels(onnx_backend)
    assert onnx_backend.precision.startswith("int")
    assert (
        compute_min_similarity(onnx_backend.encode(pixels), open_torch_backend(name).encode(pixels))
        > 0.99
    )
    assert isinstance(onnx_backend, OnnxBackend)
    onnx.checker.check_model(onnx_backend.read_graph(), full_check=True)


def test_specs_match_timm_repositories_and_preprocessing():
    for name, spec in specs.BACKBONE_SPECS.items():
        if name == spec.timm_name:
            published = timm.get_pretrained_cfg(name)
            assert spec.source == published.hf_hub_id
            preprocessing = specs.apply_timm_config(spec.preprocessing, name, vars(published))
            assert preprocessing == spec.preprocessing


def test_fixed_order_reductions_match_released_checksums():
    """Compare with the checksums of torch's results on an AMD x86-64 processor."""
    matrix = np.random.default_rng(0).random((768, 384), np.float32) - 0.5
    results = [
        fixed_order.average_rows(matrix),
        fixed_order.average_vector(matrix[:, 0]),
        fixed_order.multiply_matrix_vector(matrix, matrix[0]),
        fixed_order.resample_bicubic(matrix[: 37 * 8].reshape(37, -1), 16),
    ]
    checksums = [zlib.crc32(result.tobytes()) for result in results]
    assert checksums == [926215452, 1487837029, 1885130356, 2579569463]


def write_weights_directory(directory, model, config):
    directory.mkdir()
    save_file(model.state_dict(), directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def test_builtin_weights_directory_loads_without_timm(tmp_path, missing_research_extra):
    preprocessing = {"input_size": [3, 64, 64], "mean": [0.1, 0.2, 0.3], "crop_mode": "border"}
    config = {"architecture": "mobilenetv3_small_100", "pretrained_cfg": preprocessing}
    directory = write_weights_directory(
        tmp_path / "tuned", create_random_model(MOBILENET, num_classes=3), config
    )
    onnx_backend = open_backend(directory, "cpu")
    actual = onnx_backend.preprocessing
    pixels = create_test_pixels(onnx_backend)
    assert (actual.size, actual.mean, actual.crop_mode) == (64, (0.1, 0.2, 0.3), "border")
    np.testing.assert_allclose(
        onnx_backend.encode(pixels), open_torch_backend(directory).encode(pixels), atol=1e-5
    )


def test_weights_directory_with_model_args_loads_through_timm(tmp_path):
    arguments = {"embed_dim": 24, "depth": 1, "num_heads": 2}
    config = {"architecture": "vit_small_patch14_dinov2", "model_args": arguments}
    directory = write_weights_directory(
        tmp_path / "narrow", create_random_model(DINOV2, **arguments), config
    )
    assert open_torch_backend(directory).shape == (24,)


def test_timm_model_uses_configured_crop_mode(tmp_path):
    config = {"architecture": TINY_ENCODER, "pretrained_cfg": {"crop_mode": "squash"}}
    directory = write_weights_directory(
        tmp_path / "squashed", create_random_model(TINY_ENCODER), config
    )
    assert load_pretrained(directory).preprocessing.crop_mode == "squash"


@pytest.mark.parametrize("loader", [open_backend, load_pretrained])
@pytest.mark.parametrize(
    "changes", [{"embed_dim": 96}, {"depth": 11}, {"depth": 13}, None], ids=str
)
def test_corrupt_or_mismatched_weights_are_reported(loader, changes):
    install_random_weights(DINOV2)
    path = get_manual_weights_path(DINOV2)
    if changes:
        save_file(create_random_model(DINOV2, **SMALL | changes).state_dict(), path)
    else:
        path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(InputError, match=r"lvd142m\.safetensors is damaged or does not hold"):
        loader(DINOV2)


BUILD_SCRIPT = """
import sys
from handful.encoders.backends.loading import open_backend
open_backend(sys.argv[1], "cpu")
print(*{"torch", "timm", "sklearn", "onnxruntime.quantization"} & set(sys.modules))
"""


def test_graph_building_imports_no_heavy_library():
    install_random_weights(MOBILENET)
    assert not subprocess.check_output([sys.executable, "-c", BUILD_SCRIPT, MOBILENET]).split()


def test_auto_device_is_cpu_without_torch(monkeypatch, missing_research_extra):
    monkeypatch.setattr(loading, "has_cuda_driver", lambda: True)
    monkeypatch.setitem(sys.modules, "handful.research.episodes.devices", None)
    assert not loading.selects_gpu("auto")


def test_gpu_device_without_torch_reports_missing_extra(missing_research_extra):
    with pytest.raises(extras.MissingExtra, match="The device 'cuda' needs"):
        open_backend(DINOV2, "cuda")


@pytest.mark.parametrize("install_kind", ["missing_research_extra", "tmp_path"])
@pytest.mark.parametrize(
    ("typo", "expected"), [("defualt", "default"), (f"{SIGLIP[1:]}@112", SIGLIP)]
)
def test_unknown_encoder_suggests_closest_name(request, install_kind, typo, expected):
    request.getfixturevalue(install_kind)
    with pytest.raises(SettingError, match=f"Did you mean '{expected}'"):
        open_backend(typo, "cpu")


def test_timm_model_without_research_extra_reports_install_command(missing_research_extra):
    with pytest.raises(SettingError, match=r"timm model needs handful's 'research' extra.*pip"):
        open_backend("resnet18.a1_in1k", "cpu")


def test_directory_without_weights_is_rejected(missing_research_extra, tmp_path):
    with pytest.raises(InputError, match="is not an encoder"):
        open_backend(str(tmp_path), "cpu")
