"""The on-disk format of a run directory, version 1.

The field names of these structs are the stored JSON keys, so renaming one changes the format.
Runtime classes are converted to and from them field by field.
"""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec

from handful.utils.errors import InputError
from handful.utils.storage import read_manifest, write_manifest

RUN_FORMAT = "handful-run"
RUN_FORMAT_VERSION = 1

RUN_MANIFEST_FILE = "recipe.json"
METRICS_FILE = "metrics.jsonl"
BEST_WEIGHTS_FILE = "best.safetensors"
LAST_WEIGHTS_FILE = "last.safetensors"
PRETRAINED_WEIGHTS_FILE = "pretrained.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
TENSORBOARD_DIRECTORY = "tensorboard"


class StoredRunPreprocessing(msgspec.Struct, forbid_unknown_fields=True):
    """The `inputs.preprocessing` object of the manifest."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    tile_aspect: float = 0.0


class StoredRunInputs(msgspec.Struct, forbid_unknown_fields=True):
    """The `inputs` object of the manifest: the learner's data-dependent dimensions."""

    preprocessing: StoredRunPreprocessing | None
    classes: int = 0
    base_classes: int = 0
    features: int = 0
    attributes: int = 0
    attribute_names: tuple[str, ...] = ()


class StoredRunDepthScale(msgspec.Struct, forbid_unknown_fields=True):
    """The `depth_scale` object of the manifest."""

    integers: tuple[tuple[float, float], ...] = ()
    floats: tuple[tuple[float, float], ...] = ()
    sensor_bits: bool = False


class StoredRunManifest(msgspec.Struct, kw_only=True):
    """The content of `recipe.json`, apart from `format` and `version`.

    Attributes:
        recipe: The resolved recipe, under the documented recipe keys.
        depth_scale: None in runs that were saved before this key existed.
        versions: The package versions at training time.
        data: The data directory, or None for generated tasks.
        changed: The recipe keys that were overridden.
        digests: A digest of the file names in each split.
        split: The class names in each split.
    """

    recipe: dict[str, Any]
    inputs: StoredRunInputs
    depth_scale: StoredRunDepthScale | None = None
    versions: dict[str, str] = {}
    data: str | None
    changed: tuple[str, ...] = ()
    digests: dict[str, str]
    split: dict[str, list[str]]


class StoredHistory(msgspec.Struct, forbid_unknown_fields=True):
    """The `history` metadata of the checkpoint. `records` are lines of `metrics.jsonl`."""

    records: list[dict[str, Any]] = []
    steps: int = 0
    seconds: float = 0.0
    best_step: int = 0
    best_score: float | None = None
    measure: Literal["accuracy", "squared_error", "return"] = "accuracy"
    finished: bool = False
    seed: int = 0
    losses: dict[str, list[float]] = {}


def encode_struct(struct: msgspec.Struct) -> str:
    """Serialize `struct` as JSON. Unlike msgspec's encoder, this preserves NaN and infinity."""
    return json.dumps(struct, default=msgspec.structs.asdict)


def write_run_manifest(run_directory: Path, manifest: StoredRunManifest) -> None:
    """Write `manifest` atomically to `recipe.json` in `run_directory`."""
    content = json.loads(encode_struct(manifest))
    write_manifest(run_directory / RUN_MANIFEST_FILE, RUN_FORMAT, RUN_FORMAT_VERSION, content)


def read_run_manifest(run_directory: Path) -> StoredRunManifest:
    """Read the manifest of `run_directory`, upgrading values that earlier releases stored.

    Raises:
        InputError: The manifest is missing, invalid or of a newer format version.
    """
    path = run_directory / RUN_MANIFEST_FILE
    if not path.exists():
        raise InputError(f"{run_directory} is not a run: it has no {RUN_MANIFEST_FILE}.")
    content = read_manifest(path, RUN_FORMAT, RUN_FORMAT_VERSION)
    try:
        manifest = msgspec.convert(content, StoredRunManifest)
        _resolve_legacy_encoder_preset(manifest)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path} is damaged or from a later release: {error}") from error
    return manifest


def _resolve_legacy_encoder_preset(manifest: StoredRunManifest) -> None:
    """Replace a preset name, stored by releases up to 0.3, with the network it then denoted."""
    small_input_dinov2 = "dinov2-small@112"
    predates_mobilenet = manifest.versions.get("handful", "").startswith(("0.1.", "0.2."))
    legacy_presets = {
        "fast": small_input_dinov2 if predates_mobilenet else "mobilenetv3_small_100.lamb_in1k",
        "balanced": small_input_dinov2,
        "default": "dinov2-small",
        "accurate": "dinov2-base",
    }
    data_section = manifest.recipe["data"]
    if data_section.get("encoder") in legacy_presets:
        data_section["encoder"] = legacy_presets[data_section["encoder"]]
