"""The recipes shipped with the package. This module does not import torch or pydantic."""

import copy
import tomllib
from functools import cache
from importlib import resources
from typing import Any


def list_shipped_recipes() -> dict[str, dict[str, Any]]:
    """Return the values of all recipes by name. `[variants.X]` of a file is the recipe `FILE-X`."""
    return copy.deepcopy(_parse_shipped_recipes())


def get_shipped_recipe(name: str) -> dict[str, Any] | None:
    """Return a mutable copy of the values of recipe `name`, or None if it is not shipped."""
    return copy.deepcopy(_parse_shipped_recipes().get(name))


@cache
def _parse_shipped_recipes() -> dict[str, dict[str, Any]]:
    recipes = {}
    for file in (resources.files("handful.research.recipes") / "shipped").iterdir():
        if file.name.endswith(".toml"):
            name = file.name.removesuffix(".toml")
            values = tomllib.loads(file.read_text("utf-8"))
            for suffix, changes in values.pop("variants", {}).items():
                recipes[f"{name}-{suffix}"] = apply_variant(values, changes)
            recipes[name] = values
    return dict(sorted(recipes.items()))


def get_recipe_summaries() -> dict[str, str]:
    return {name: values["summary"] for name, values in list_shipped_recipes().items()}


def apply_variant(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge a variant's `changes` into recipe `values`, section by section.

    As with overrides, setting the `name` of a component discards the component's previous options.
    """
    merged = values | changes
    for key, section in merged.items():
        if isinstance(section, dict):
            replaces_component = key != "data" and "name" in changes.get(key, {})
            base_section = values.get(key)
            if replaces_component or not isinstance(base_section, dict):
                base_section = {}
            merged[key] = base_section | section
    return merged
