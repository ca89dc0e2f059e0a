"""Loading of a recipe by name or path, with overrides."""

import logging
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from handful.data.text import read_text_file
from handful.registry import METHODS
from handful.research.recipes.listing import apply_variant, get_shipped_recipe, list_shipped_recipes
from handful.research.recipes.recipe import Recipe
from handful.research.run_format import RUN_MANIFEST_FILE, read_run_manifest
from handful.research.training.schedule import flatten_toml_table
from handful.utils.errors import InputError, create_unknown_name_error, require

logger = logging.getLogger(__name__)

# Keys of tables whose entry names may contain dots.
_TABLE_KEYS = ("train.rate_factors",)


def load_recipe(recipe: str | Path | Recipe, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load and validate a recipe, applying `overrides` to dotted keys such as `train.steps`.

    `recipe` is a shipped recipe's name, a run directory, a TOML file, or `FILE.toml:X` for the
    file's `[variants.X]`.
    """
    shipped = None if isinstance(recipe, Recipe) else get_shipped_recipe(str(recipe))
    if (
        not isinstance(recipe, Recipe)
        and shipped is None
        and Path(recipe, RUN_MANIFEST_FILE).is_file()
    ):
        recipe = _read_run_recipe(Path(recipe))
    if isinstance(recipe, Recipe):
        values = recipe.model_dump(mode="json")
    elif shipped is not None:
        values = shipped
    elif variant_match := re.fullmatch(r"(.+\.toml):([^/\\]+)", str(recipe), re.IGNORECASE):
        values = _read_recipe_file(Path(variant_match[1]), variant_match[2])
    elif Path(recipe).is_file() or Path(recipe).suffix == ".toml":
        values = _read_recipe_file(Path(recipe))
    else:
        raise create_unknown_name_error("recipe", str(recipe), list_shipped_recipes())
    overrides = overrides or {}
    # A component with a different name does not inherit the options of the previous one.
    for section in ("method", "inner", "backbone"):
        name = overrides.get(f"{section}.name")
        current = values.get(section)
        if name and isinstance(current, dict) and name != current.get("name"):
            values[section] = {}
    if (
        "method.name" in overrides
        and not METHODS[str(overrides["method.name"])].load().traits.wraps
    ):
        values.pop("inner", None)
    for key, value in overrides.items():
        _apply_override(values, key, value)
    _resolve_data_paths(values, Path.cwd())
    return Recipe.from_values(values)


def _read_run_recipe(run_directory: Path) -> Recipe:
    manifest = read_run_manifest(run_directory)
    try:
        return Recipe.from_run(manifest.recipe, run_directory)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        path = run_directory / RUN_MANIFEST_FILE
        raise InputError(f"{path} is damaged or from a later release: {error}") from error


def _read_recipe_file(path: Path, variant: str | None = None) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text_file(path, "Save it as UTF-8."))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    variants = values.pop("variants", {})
    require(
        isinstance(variants, dict)
        and all(isinstance(changes, dict) for changes in variants.values()),
        f"In {path}, each variant must be a table, such as [variants.short].",
    )
    if variant is not None:
        require(bool(variants), f"{path} has no [variants.{variant}], nor any other variant.")
        if variant not in variants:
            raise create_unknown_name_error(f"variant of {path}", variant, variants)
        values = apply_variant(values, variants[variant])
    elif variants:
        example = f"{path}:{next(iter(variants))}"
        logger.info("Using %s without its variants. To select one, pass %s.", path, example)
    _resolve_data_paths(values, path.absolute().parent)
    return values


def _resolve_data_paths(values: dict[str, Any], base_directory: Path) -> None:
    data = values.get("data")
    for key in ("split", "attributes"):
        if isinstance(data, dict) and isinstance(data.get(key), str):
            data[key] = str(base_directory / data[key])


def _apply_override(values: dict[str, Any], key: str, value: Any) -> None:
    table = next((table for table in _TABLE_KEYS if key.startswith(f"{table}.")), None)
    *sections, name = (table or key).split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {"name": "conv4"} if section == "backbone" else {}
        values = values[section]
        require(isinstance(values, dict), f"Cannot set {key}: '{section}' is not a section.")
    if table:
        entries = values.get(name, {})
        require(isinstance(entries, dict), f"Cannot set {key}: '{name}' is not a table.")
        value = flatten_toml_table(entries) | flatten_toml_table(
            {key.removeprefix(f"{table}."): value}
        )
    require(
        (table or key) in _TABLE_KEYS or not isinstance(values.get(name), dict),
        f"Cannot set {key}: it is a section. Set one of its keys, as in {key}.KEY=VALUE.",
    )
    values[name] = value
