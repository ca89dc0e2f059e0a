"""Encoder directories: a training run, or the weights of a timm model."""

import hashlib
import json
from pathlib import Path
from typing import Any

from handful.utils.errors import InputError
from handful.utils.storage import compute_file_digest, read_json


def is_directory_name(name: str) -> bool:
    """Return whether `name` is a directory. It must be absolute, which no timm model name is."""
    return Path(name).is_absolute() and Path(name).is_dir()


def is_run_directory(path: Path) -> bool:
    return (path / "recipe.json").is_file()


def read_weights_directory(directory: Path) -> tuple[Path, dict[str, Any]]:
    """Return the safetensors path and the timm configuration in `directory`.

    Without a `config.json`, the architecture is the name of the file or of the directory.
    """
    paths = [
        path for path in sorted(directory.glob("*.safetensors")) if not path.name.startswith(".")
    ]
    paths = [path for path in paths if path.stem == "model"] or paths
    if len(paths) != 1:
        raise InputError(
            f"{directory} is not an encoder. Expected a run; or timm's model.safetensors and "
            "config.json; or a single TIMM-NAME.safetensors. Pickled weights are never loaded."
        )
    [weights_path] = paths
    config_path = directory / "config.json"
    if not config_path.is_file():
        architecture = directory.name if weights_path.stem == "model" else weights_path.stem
        return weights_path, {"architecture": architecture}
    config = read_json(config_path)
    if not (isinstance(config, dict) and isinstance(config.get("architecture"), str)):
        raise InputError(f"{config_path} is not a timm configuration: it has no 'architecture'.")
    return weights_path, config


def compute_directory_digest(directory: Path) -> str:
    """Return the SHA-256 of the weights and the backbone configuration in `directory`."""
    if is_run_directory(directory):
        config = read_json(directory / "recipe.json").get("recipe", {}).get("backbone")
        weights_path = directory / "best.safetensors"
        if not weights_path.is_file():
            raise InputError(
                f"{directory} has no weights: training stopped before {weights_path.name} was "
                "saved. Resume or repeat the run."
            )
    else:
        weights_path, config = read_weights_directory(directory)
    description = json.dumps([compute_file_digest(weights_path), config], sort_keys=True)
    return hashlib.sha256(description.encode()).hexdigest()
