"""Specs of the built-in backbones, which run without torch: weights, architecture and input.

Saved models store the backbone names, so the spec of a name must never change.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from handful.data.images.preprocessing import Preprocessing
from handful.encoders.checkpoints import (
    has_supported_layout,
    read_arrays,
    read_siglip_arrays,
    wrap_weight_errors,
)
from handful.encoders.directories import (
    compute_directory_digest,
    is_directory_name,
    read_weights_directory,
)
from handful.encoders.towers import SIGLIP2_IMAGE_TOWER, Tower, find_tower
from handful.encoders.weights import find_weights
from handful.onnx.architectures import Architecture, MobileNet, Transformer
from handful.onnx.layers import WeightArrays
from handful.onnx.pooling import DEFAULT_VIEWS, LayerOutput, View
from handful.registry import ENCODERS
from handful.utils.errors import SettingError, create_unknown_name_error, find_closest_name, require
from handful.utils.extras import build_install_command, has_extra, require_research
from handful.utils.storage import compute_file_digest

# DINOv2 is published at 518 px, which costs eight times as much for about a point of accuracy.
DINOV2_SIZE = 224

# Maps the preprocessing keys of a timm `config.json` to the fields of `Preprocessing`.
TIMM_PREPROCESSING_KEYS = {
    "mean": "mean",
    "std": "std",
    "crop_pct": "crop",
    "crop_mode": "crop_mode",
    "interpolation": "interpolation",
}

_IMAGENET = Preprocessing(224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@dataclass(frozen=True)
class BackboneSpec:
    """A backbone whose ONNX graph is built directly from its weights.

    Attributes:
        timm_name: The equivalent timm model, which runs on a GPU and is the reference in tests.
        source: The Hugging Face Hub repository of the weights, or one tower of a checkpoint.
    """

    timm_name: str
    source: str | Tower
    architecture: Architecture
    preprocessing: Preprocessing
    views: tuple[View, ...] = DEFAULT_VIEWS


def _create_timm_specs(
    name: str, architecture: Architecture, preprocessing: Preprocessing
) -> dict[str, BackboneSpec]:
    """Return a spec for `name` with its pretrained tag and one without, as timm accepts both."""
    return {
        alias: BackboneSpec(alias, f"timm/{name}", architecture, preprocessing)
        for alias in (name, name.partition(".")[0])
    }


def _create_dinov2_specs(variant: str, width: int, depth: int) -> dict[str, BackboneSpec]:
    """Return the specs of a DINOv2 variant, with and without register tokens."""
    architecture = Transformer(patch=14, width=width, depth=depth, heads=width // 64)
    preprocessing = replace(_IMAGENET, size=DINOV2_SIZE)
    return {
        **_create_timm_specs(f"vit_{variant}_patch14_dinov2.lvd142m", architecture, preprocessing),
        **_create_timm_specs(
            f"vit_{variant}_patch14_reg4_dinov2.lvd142m", architecture, preprocessing
        ),
    }


def _with_input_size(spec: BackboneSpec, size: int) -> BackboneSpec:
    return replace(spec, preprocessing=replace(spec.preprocessing, size=size))


def _create_multi_view_spec(
    spec: BackboneSpec, *views: View, float_blocks: int = 0
) -> BackboneSpec:
    """Return `spec` with `views` of the uncropped image, which is tiled above a 3:1 aspect."""
    preprocessing = replace(spec.preprocessing, crop=1.0, crop_mode="squash", tile_aspect=3.0)
    architecture = spec.architecture
    if isinstance(architecture, Transformer):
        architecture = replace(architecture, smoothed=True, float_blocks=float_blocks)
    return replace(spec, architecture=architecture, preprocessing=preprocessing, views=views)


BACKBONE_SPECS = {
    **_create_dinov2_specs("small", width=384, depth=12),
    **_create_dinov2_specs("base", width=768, depth=12),
    **_create_dinov2_specs("large", width=1024, depth=24),
    **_create_timm_specs(
        "mobilenetv3_small_100.lamb_in1k", MobileNet(), replace(_IMAGENET, crop=0.875)
    ),
    "siglip2-base-patch16-224": BackboneSpec(
        "vit_base_patch16_siglip_224",
        SIGLIP2_IMAGE_TOWER,
        Transformer(16, 768, 12, 12, attention_pool=True, gelu_approximation="tanh", smoothed=True),
        Preprocessing(224, (0.5,) * 3, (0.5,) * 3, crop_mode="squash", tile_aspect=3.0),
    ),
}
BACKBONE_SPECS |= {
    "mobilenet-views": _create_multi_view_spec(
        BACKBONE_SPECS["mobilenetv3_small_100.lamb_in1k"],
        View("mobile.spread", LayerOutput(6), "spread"),
        View("mobile.middle", LayerOutput(5), "middle"),
    ),
    "dinov2-views": _create_multi_view_spec(
        BACKBONE_SPECS["vit_small_patch14_dinov2.lvd142m"],
        View("dino.class"),
        View("dino.extremes", LayerOutput(12), "extremes"),
        View("dino.texture", LayerOutput(9), "mean"),
        float_blocks=1,  # Quantizing this block erases small differences on a blank background.
    ),
    "dinov2-patches": _create_multi_view_spec(
        _with_input_size(BACKBONE_SPECS["vit_small_patch14_dinov2.lvd142m"], 448),
        View("patches.6", LayerOutput(6), "none"),
        View("patches.8", LayerOutput(8), "none"),
        float_blocks=1,
    ),
    "siglip2-views": _create_multi_view_spec(
        BACKBONE_SPECS["siglip2-base-patch16-224"],
        View("siglip.pool"),
        View("siglip.extremes", LayerOutput(8, final_norm=False), "extremes"),
    ),
}


@dataclass(frozen=True)
class BuiltinBackbone:
    """A backbone spec and the local path of its weights."""

    name: str
    spec: BackboneSpec
    weights_path: Path
    weights_digest: str

    def read_arrays(self) -> WeightArrays:
        """Read the weights, keyed by timm's parameter names."""
        is_siglip = isinstance(self.spec.source, Tower)
        return (
            read_siglip_arrays(self.weights_path) if is_siglip else read_arrays(self.weights_path)
        )


def find_builtin_backbone(name: str) -> BuiltinBackbone | None:
    """Resolve a backbone name or a weights directory, downloading the weights if necessary.

    Return None if only timm can load `name`.
    """
    if is_directory_name(name):
        return _resolve_weights_directory(Path(name))
    spec = BACKBONE_SPECS.get(name.partition("@")[0])
    if spec is None:
        return None
    if size := parse_input_size(name):
        spec = _with_input_size(spec, size)
    if isinstance(spec.source, Tower):
        return BuiltinBackbone(name, spec, find_tower(spec.source), spec.source.sha256)
    weights_path = find_weights(spec.timm_name, spec.source)
    return BuiltinBackbone(name, spec, weights_path, compute_file_digest(weights_path))


def parse_input_size(name: str) -> int | None:
    """Return the input size, in pixels, after the `@` in `name`, or None if there is none."""
    size = name.partition("@")[2]
    require(
        not size or (size.isdecimal() and 28 <= int(size) <= 1024),
        f"The size after @ must be from 28 to 1024 pixels, not '{size}'.",
    )
    return int(size) if size else None


def apply_timm_config(
    preprocessing: Preprocessing, name: str, config: Mapping[str, Any]
) -> Preprocessing:
    """Return `preprocessing` overridden by `config`, timm's configuration of the model `name`."""
    changes = {
        field: config[key] for key, field in TIMM_PREPROCESSING_KEYS.items() if config.get(key)
    }
    if "input_size" in config:
        changes["size"] = DINOV2_SIZE if "dinov2" in name else config["input_size"][-1]
    return replace(preprocessing, **changes)


def _resolve_weights_directory(directory: Path) -> BuiltinBackbone | None:
    weights_path, config = read_weights_directory(directory)
    name = config["architecture"]
    spec = BACKBONE_SPECS.get(name)
    if spec is None or spec.timm_name != name or config.get("model_args"):
        return None
    preprocessing = apply_timm_config(
        spec.preprocessing, name, config.get("pretrained_cfg", config)
    )
    with wrap_weight_errors(weights_path, name):
        if len(preprocessing.mean) != 3 or not has_supported_layout(weights_path):
            return None
    spec = replace(spec, preprocessing=preprocessing)
    return BuiltinBackbone(name, spec, weights_path, compute_directory_digest(directory))


def create_unknown_encoder_error(name: str, timm_names: Iterable[str] = ()) -> SettingError:
    """Return the error for an unknown encoder, listing the presets and the closest valid name."""
    stem = name.partition("@")[0]
    choices = set(ENCODERS)
    if closest := find_closest_name(stem.lower(), {*ENCODERS, *BACKBONE_SPECS, *timm_names}):
        choices.add(closest)
    return create_unknown_name_error("encoder or directory", stem, choices)


def require_timm(name: str) -> None:
    """Raise if timm is not installed. The error covers both a timm model name and a typo."""
    if has_extra("research"):
        return
    if is_directory_name(name):
        read_weights_directory(Path(name))  # Raises if there are no weights, which timm cannot fix.
        require_research(f"The model in {name}")
    raise SettingError(
        f"{create_unknown_encoder_error(name)} Any other timm model needs handful's 'research' "
        f"extra. Install it with: {build_install_command('research')}"
    )
