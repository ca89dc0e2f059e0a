"""A run's encoder stays the same when a later release redefines a preset."""

import json
import shutil
from pathlib import Path

import pytest

from handful import Run
from handful.encoders.presets import resolve_encoder
from handful.research.recipes.loading import load_recipe

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize(
    ("stored_name", "release", "expected"),
    [
        ("default", "0.3.0", "vit_small_patch14_dinov2.lvd142m"),
        ("accurate", "0.3.0", "vit_base_patch14_dinov2.lvd142m"),
        ("fast", "0.3.0", "mobilenetv3_small_100.lamb_in1k"),
        ("fast", "0.2.0", "vit_small_patch14_dinov2.lvd142m@112"),
        ("default.v2", "0.4.0", "default.v2"),
    ],
)
def test_run_resolves_preset_as_of_its_release(tmp_path, stored_name, release, expected):
    directory = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    manifest = json.loads((directory / "recipe.json").read_text())
    manifest["recipe"]["data"]["encoder"] = stored_name
    manifest["versions"]["handful"] = release
    (directory / "recipe.json").write_text(json.dumps(manifest))
    assert resolve_encoder(Run.open(directory).get_frozen_encoder()) == expected


def test_recipe_stores_versioned_preset_name():
    recipe = load_recipe("relation-zero-shot-cub100", {"data.encoder": "default"})
    assert recipe.model_dump()["data"]["encoder"] == "default.v2"
