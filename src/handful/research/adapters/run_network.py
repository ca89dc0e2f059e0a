"""A training run's backbone as an encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from handful.data.images.depth import DepthScale
from handful.encoders.encoder import compute_backbone_digest
from handful.encoders.encoding import LoadedBackbone, encode_images
from handful.encoders.presets import resolve_encoder
from handful.research.adapters.batch_norm import (
    estimate_batch_norm_statistics,
    find_batch_norm_layers,
    load_batch_norm_statistics,
    serialize_batch_norm_statistics,
)
from handful.research.adapters.pretrained import PretrainedModel
from handful.research.adapters.torch_network import PixelNetwork, TorchNetwork
from handful.research.episodes.devices import choose_device
from handful.research.experiments.run import Run

# The maximum number of images for estimating batch normalization statistics.
_MAX_STATISTICS_IMAGES = 256


def read_run_encoder(run_directory: Path) -> tuple[str, DepthScale]:
    """Return the run's encoder name and depth scale.

    The name is `run_directory` itself, or the frozen encoder whose features the run trained on.
    """
    run = Run.open(run_directory)
    name = (
        str(run_directory)
        if run.inputs.preprocessing
        else resolve_encoder(run.get_frozen_encoder())
    )
    return name, run.depth_scale


def compute_example_statistics(
    run_directory: Path, examples: Sequence[Any], depth_scale: DepthScale
) -> bytes:
    """Return the backbone's serialized batch normalization statistics on the images `examples`.

    The result is empty if the run's method does not benefit from them.
    """
    run = Run.open(run_directory)
    backbone, head = run.load().split()
    if backbone is None or not find_batch_norm_layers(head):
        return b""
    pixel_source = LoadedBackbone(PixelNetwork(run.preprocessing), run.preprocessing)
    sample = examples[:: 1 + len(examples) // _MAX_STATISTICS_IMAGES]
    # Unreadable examples are skipped here, and reported when all examples are encoded.
    [images] = encode_images([pixel_source], sample, depth_scale, use_cache=False).features
    if not len(images):
        return b""
    estimate_batch_norm_statistics(backbone, lambda: backbone(torch.from_numpy(images)))
    return serialize_batch_norm_statistics(backbone)


def load_backbone(run_directory: Path, statistics: bytes) -> PretrainedModel:
    """Load the run's backbone, applying the batch normalization `statistics` unless empty."""
    run = Run.open(run_directory)
    backbone = run.load_backbone()
    if statistics:
        load_batch_norm_statistics(backbone, statistics)
    return PretrainedModel(
        backbone, run.preprocessing, compute_backbone_digest(run_directory, statistics)
    )


def open_backbone(run_directory: Path, statistics: bytes, device: str) -> TorchNetwork:
    """Return the run's backbone as an encoder network on `device`."""
    return load_backbone(run_directory, statistics).build_encoder(choose_device(device))


def open_pixel_network(run_directory: Path) -> PixelNetwork:
    """Return an identity network with the run's preprocessing."""
    return PixelNetwork(Run.open(run_directory).preprocessing)
