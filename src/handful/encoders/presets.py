"""Encoder presets: the backbones that each name runs, and the views that they compute."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from handful.encoders.features import DEFAULT_VIEW, ViewWeights
from handful.registry import ENCODERS
from handful.utils.errors import require


@dataclass(frozen=True)
class ViewTraits:
    """The task-independent properties of a view.

    Attributes:
        prior: Its prior weight, relative to the other views.
        unrelated_novelty: The mean novelty score of an out-of-distribution image. Dividing by it
            puts the novelty of all views on one scale.
    """

    prior: float = 1.0
    unrelated_novelty: float = 1.0


# The priors are selected by benchmarks/tune_view_weights.py. The novelty scores are means over the
# images of twelve data sets, each scored against examples from the others.
VIEWS = {
    "mobile.spread": ViewTraits(1, 0.6),
    "mobile.middle": ViewTraits(1, 0.75),
    "dino.class": ViewTraits(2, 0.95),
    "dino.extremes": ViewTraits(1, 0.45),
    "dino.texture": ViewTraits(1, 0.6),
    "siglip.pool": ViewTraits(4, 0.6),
    "siglip.extremes": ViewTraits(1, 0.35),
}


def get_view_traits(name: str) -> ViewTraits:
    """Return the traits of the view `name`, or the defaults if no preset has that view."""
    return VIEWS.get(name) or ViewTraits()


@dataclass(frozen=True)
class EncoderStage:
    """One stage of an encoder cascade: backbones that share one decoding of each image.

    Attributes:
        weights: The prior weights of the views of this stage and all earlier ones.
    """

    backbone_names: tuple[str, ...]
    weights: ViewWeights


def _create_stage(backbone_names: tuple[str, ...], *view_prefixes: str) -> EncoderStage:
    views = [name for name in VIEWS if name.partition(".")[0] in view_prefixes]
    return EncoderStage(backbone_names, {name: VIEWS[name].prior for name in views})


_BALANCED_STAGE = _create_stage(("mobilenet-views", "dinov2-views@168"), "mobile", "dino")
_ALL_PREFIXES = ("mobile", "dino", "siglip")

# A later stage runs only on the images that do not exit early at a previous one.
# Saved models and runs store these names, so the stages of a name must never change.
PRESET_STAGES: Mapping[str, tuple[EncoderStage, ...]] = {
    "fast.v2": (_create_stage(("mobilenet-views",), "mobile"),),
    "balanced.v2": (_BALANCED_STAGE,),
    "default.v2": (_BALANCED_STAGE, _create_stage(("siglip2-views",), *_ALL_PREFIXES)),
    "accurate.v2": (
        _create_stage(("mobilenet-views", "dinov2-views", "siglip2-views"), *_ALL_PREFIXES),
    ),
}


def get_versioned_name(encoder: str) -> str:
    """Return the versioned name of a preset, which a later release may redefine; else `encoder`."""
    is_preset = encoder in ENCODERS and ENCODERS[encoder].target in PRESET_STAGES
    return ENCODERS[encoder].target if is_preset else encoder


def resolve_encoder(encoder: str) -> str:
    """Return the name to store: a versioned preset, a backbone name or an absolute path."""
    if encoder in ENCODERS:
        return ENCODERS[encoder].target
    if Path(encoder).is_dir():
        return str(Path(encoder).absolute())
    preset, _, size = encoder.partition("@")
    if preset not in ENCODERS:
        return encoder
    target = ENCODERS[preset].target
    require(
        target not in PRESET_STAGES,
        f"'{preset}' combines several backbones with fixed input sizes, so it takes no @{size}. "
        f"Choose '{preset}', or a single backbone such as dinov2-small@{size}.",
    )
    return f"{target.partition('@')[0]}@{size}"


def get_encoder_stages(name: str) -> tuple[EncoderStage, ...]:
    """Return the stages of `name`, a result of `resolve_encoder`."""
    return PRESET_STAGES.get(name) or (EncoderStage((name,), {DEFAULT_VIEW: 1.0}),)
