import shutil
from importlib import resources

import pytest

from handful.research.recipes.loading import load_recipe
from handful.utils.errors import SettingError

CUSTOM_RECIPE = 'data.name = "folder"\nmethod.name = "protonet"\ntrain.steps = 9\nseed = 1\n'


def test_copied_recipe_file_loads_same_recipe_and_variants(tmp_path):
    shipped = resources.files("handful.research.recipes") / "shipped" / "tadam-fc100.toml"
    copy = shutil.copy(shipped, tmp_path / "mine.toml")
    assert load_recipe(copy) == load_recipe("tadam-fc100")
    for variant in ("5shot", "conv4"):
        copied_variant, shipped_variant = f"{copy}:{variant}", f"tadam-fc100-{variant}"
        assert load_recipe(copied_variant, {"seed": 2}) == load_recipe(shipped_variant, {"seed": 2})


def test_variant_paths_are_relative_to_recipe_file(tmp_path):
    (tmp_path / "mine.toml").write_text(
        CUSTOM_RECIPE + '[variants.other]\ndata.split = "other.json"'
    )
    assert load_recipe(tmp_path / "mine.toml:other").data.split == str(tmp_path / "other.json")


def test_train_logs_variant_selection_syntax(train, tmp_path):
    (tmp_path / "mine.toml").write_text(CUSTOM_RECIPE + "[variants.other]\nseed = 2")
    outcome = train(recipe=tmp_path / "mine.toml")
    assert outcome.status == 0
    assert "mine.toml:other" in outcome.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"has no \[variants.short\]"),
        ("[variants.shorter]", "Did you mean 'shorter'"),
        ("variants = 3", "must be a table"),
        ("[variants]\nseed = 3", "must be a table"),
        ("[variants.short]\nseed.x = 3", "Cannot use seed"),
        ("[variants.short]\ntrain = 3", "Cannot use train"),
        ("[variants.short]\ntrain.step = 3", "Did you mean 'train.steps'"),
    ],
)
def test_load_recipe_rejects_invalid_variant(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(CUSTOM_RECIPE + text)
    with pytest.raises(SettingError, match=message):
        load_recipe(tmp_path / "mine.toml:short")
