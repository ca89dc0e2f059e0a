"""The labels of a table row: backbone, data set, and the settings that distinguish the row."""

import hashlib
import inspect
import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from handful.registry import BACKBONES
from handful.research.experiments.run import Run

type TrainingSettings = dict[str, Any]

# With more differing keys than this, a name shows only those that it needs to be unique.
_MAX_KEYS_IN_NAME = 3
_BACKBONE_KEY = "backbone"
_FILES_DIGEST_KEY = "data.files"
# Key patterns, in order of priority for a row's name.
_KEY_PRIORITY = (
    "inner.name",
    "method.*",
    "inner.*",
    _BACKBONE_KEY,
    "data.name",
    "*.enabled",
    "train.shots",
    "train.steps",
    "pretrain.steps",
    "train.*",
    _FILES_DIGEST_KEY,
    "*",
)


class BackboneLabel(NamedTuple):
    """A backbone as a table shows it.

    Attributes:
        pretrained: True if it was pretrained on external data; None if that is unknown.
    """

    name: str
    pretrained: bool | None

    def __str__(self) -> str:
        return f"{self.name}, pretrained" if self.pretrained else self.name


def describe_backbone(run: Run) -> BackboneLabel:
    """Return the backbone's name, or timm's model name, with its non-default options."""
    recipe = run.recipe
    if recipe.traits.from_attributes:
        return BackboneLabel(
            "resnet101" if recipe.dataset.has_precomputed_features else recipe.data.encoder, True
        )
    name = recipe.backbone.name
    options = dict(recipe.backbone.options)
    parameters = inspect.signature(BACKBONES[name].load()).parameters
    pretrained = bool(options.pop("pretrained", False))
    if name == "timm":
        name = options.pop("model", name)
    assignments = [
        _format_assignment(key, value)
        for key, value in options.items()
        if value != parameters[key].default
    ]
    return BackboneLabel(" ".join([name, *assignments]), pretrained)


def get_dataset_label(dataset_name: str, data_directory: Path | None) -> str:
    """Return `dataset_name`, or the directory's name for the generic data set `folder`."""
    if dataset_name == "folder" and data_directory:
        return data_directory.resolve().name
    return dataset_name


def get_training_settings(run: Run) -> TrainingSettings:
    """Return all settings that affect training, except the seed. Equal settings share a row."""
    # Paths differ between machines, so a digest of the split and file names replaces them.
    excluded_keys = ("seed", "summary", "data.split", "data.encoder", "data.attributes")
    settings = {
        key: value
        for key, value in run.recipe.to_flat_dict().items()
        if key not in excluded_keys and not key.startswith("backbone.")
    }
    if table_path := run.recipe.data.attributes:
        settings["data.attributes"] = Path(table_path).name
    training_files = [(run.split.get(name), run.digests.get(name)) for name in ("train", "val")]
    digest = hashlib.sha256(ascii(training_files).encode()).hexdigest()[:8]
    return settings | {_BACKBONE_KEY: str(describe_backbone(run)), _FILES_DIGEST_KEY: digest}


def find_differing_settings(rows: Sequence[TrainingSettings]) -> list[TrainingSettings]:
    """Reduce each of `rows` to the keys whose values differ between rows, in order of priority."""
    differing_keys = [
        key for key in _list_keys(rows) if len({repr(row[key]) for row in rows if key in row}) > 1
    ]
    dataset_names = {row["data.name"] for row in rows}
    dataset_versions = {(row["data.name"], row[_FILES_DIGEST_KEY]) for row in rows}
    if len(dataset_versions) == len(dataset_names):  # The name already implies the digest.
        differing_keys = [key for key in differing_keys if key != _FILES_DIGEST_KEY]
    differing_keys.sort(key=_get_key_priority)
    return [{key: row[key] for key in differing_keys if key in row} for row in rows]


def build_row_names(method_name: str, differences: Sequence[TrainingSettings]) -> list[str]:
    """Return a distinct name for each row of one method, from `find_differing_settings`."""
    keys = _list_keys(differences)
    if len(keys) > _MAX_KEYS_IN_NAME:
        keys = _select_distinguishing_keys(keys, differences)
    names = []
    for settings in differences:
        assignments = [_format_assignment(key, settings[key]) for key in keys if key in settings]
        if len(assignments) < len(settings):
            assignments.append("...")
        names.append(f"{method_name} ({', '.join(assignments)})" if assignments else method_name)
    return names


def _list_keys(rows: Sequence[TrainingSettings]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _get_key_priority(key: str) -> int:
    return next(index for index, pattern in enumerate(_KEY_PRIORITY) if fnmatchcase(key, pattern))


def _select_distinguishing_keys(keys: Sequence[str], rows: Sequence[TrainingSettings]) -> list[str]:
    """Greedily select the `keys` that increase the number of distinguishable `rows`."""

    def count_distinct_rows(selected_keys: list[str]) -> int:
        return len({repr([row.get(key) for key in selected_keys]) for row in rows})

    selected: list[str] = []
    for key in keys:
        if count_distinct_rows([*selected, key]) > count_distinct_rows(selected):
            selected.append(key)
    return selected


def _format_assignment(key: str, value: Any) -> str:
    """Format a setting as `key=value`, omitting the prefix of a method's option."""
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return text if key == _BACKBONE_KEY else f"{key.removeprefix('method.')}={text}"
