"""Upgrades the manifest and the arrays of an earlier format version to the current one."""

from typing import Any

import numpy as np

from handful.core.state import NamedArrays, select_prefix
from handful.encoders.features import CONTENT_ID_BYTES, hash_rows

type RawManifest = dict[str, Any]


def upgrade_model(manifest: RawManifest, arrays: NamedArrays) -> tuple[RawManifest, NamedArrays]:
    if manifest["version"] < 3:
        manifest, arrays = _add_stages(manifest, arrays)
    if manifest["version"] < 5:
        manifest = _remove_one_class_stage(manifest)
        if manifest["encoder"]:
            arrays = _add_content_ids(arrays)
    return manifest, arrays


def _add_stages(manifest: RawManifest, arrays: NamedArrays) -> tuple[RawManifest, NamedArrays]:
    """Upgrade versions 1 and 2, which had one network, one view and one stage."""
    stage = {
        "prior": {"features": 1.0},
        "views": {"features": {"weight": 1.0, "mean_similarity": manifest["likeness"]}},
        "scale": manifest["scale"],
        "threshold": manifest["threshold"],
        **manifest["calibration"],
    }
    if encoder := manifest["encoder"]:
        network = {name: encoder[name] for name in ("weights", "preprocessing")}
        encoder = {**encoder, "networks": [network], "depth_scale": {"sensor_bits": True}}
        if manifest["version"] == 1 and encoder["precision"] == "auto":
            encoder["precision"] = "int8-for-photos"
    new_names = {
        "features": "views/features",
        "ids": "ids",
        "origins": "origins",
        "truths": "stages/0/own_probabilities",
        "head_graph": "stages/0/head_graph",
    }
    arrays = {new_names.get(name, f"fits/features/{name}"): array for name, array in arrays.items()}
    return {**manifest, "stages": [stage], "encoder": encoder}, arrays


def _add_content_ids(arrays: NamedArrays) -> NamedArrays:
    """Upgrade versions up to 4, which identified an example by the hash of its features.

    The pixels may be gone, so that hash stays the identifier of these examples.
    """
    content_ids = {}
    for prefix in ("", "negatives/"):
        for view, rows in select_prefix(f"{prefix}views/", arrays).items():
            hashes = np.frombuffer(b"".join(hash_rows(rows)), np.uint8)
            content_ids[f"{prefix}content_ids/{view}"] = hashes.reshape(-1, CONTENT_ID_BYTES)
    return arrays | content_ids


def _remove_one_class_stage(manifest: RawManifest) -> RawManifest:
    """Upgrade versions 3 and 4, in which a model of one class had a placeholder stage."""
    if len(manifest["classes"]) > 1 or manifest.get("negative_classifier"):
        return manifest
    return {**manifest, "stages": [], "first_stage_views": manifest["stages"][0]["prior"]}
