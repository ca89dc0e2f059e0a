"""Locating a timm model's published weights, and creating the model from them."""

from pathlib import Path
from typing import Any

import timm
from torch import nn

from handful.encoders.weights import find_weights
from handful.utils.errors import InputError


def find_published_weights(name: str) -> Path:
    """Return the path of the timm model's safetensors file, downloading it if necessary."""
    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        raise InputError(f"{name} has no safetensors weights on the Hugging Face Hub.")
    return find_weights(name, config.hf_hub_id)


def create_pretrained_timm_model(
    name: str, overlay: dict[str, Any], arguments: dict[str, Any]
) -> nn.Module:
    """Create the timm model `name` without its classifier. `overlay` specifies the weights."""
    overlay = overlay | {"custom_load": False}
    arguments = arguments | {"num_classes": 0}
    return timm.create_model(name, True, pretrained_cfg_overlay=overlay, **arguments).eval()
