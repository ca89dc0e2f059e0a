"""A run directory can be loaded as a recipe."""

import json

import pytest

from handful.research.recipes.loading import load_recipe
from handful.utils.errors import InputError


def write_run_manifest(run_directory, **fields):
    manifest = {"format": "handful-run", "version": 1, "inputs": {"preprocessing": None}}
    manifest |= {"data": None, "digests": {}, "split": {}, **fields}
    (run_directory / "recipe.json").write_text(json.dumps(manifest))


@pytest.fixture
def recipe_values():
    return load_recipe("protonet-folder").model_dump(mode="json")


def test_load_recipe_applies_overrides_to_run_recipe(tmp_path, recipe_values):
    write_run_manifest(tmp_path, recipe=recipe_values)
    assert load_recipe(tmp_path, {"seed": 3}) == load_recipe("protonet-folder", {"seed": 3})


@pytest.mark.parametrize(
    ("release", "expected_encoder"),
    [("0.2.0", "dinov2-small@112"), ("0.3.0", "mobilenetv3_small_100.lamb_in1k")],
)
def test_load_recipe_upgrades_legacy_preset(tmp_path, recipe_values, release, expected_encoder):
    recipe_values["data"]["encoder"] = "fast"
    write_run_manifest(tmp_path, recipe=recipe_values, versions={"handful": release})
    assert load_recipe(tmp_path) == load_recipe(
        "protonet-folder", {"data.encoder": expected_encoder}
    )


@pytest.mark.parametrize("fields", [{}, {"recipe": 3}, {"recipe": {"data": {"name": "folder"}}}])
def test_load_recipe_rejects_corrupt_manifest(tmp_path, fields):
    write_run_manifest(tmp_path, **fields)
    with pytest.raises(InputError, match=r"recipe\.json is damaged"):
        load_recipe(tmp_path)
