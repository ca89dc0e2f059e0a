import pytest

from handful.research.recipes.loading import load_recipe
from handful.research.recipes.recipe import Recipe
from handful.utils.errors import InputError


@pytest.mark.parametrize("section", ["method", "backbone", "data"])
def test_from_run_reports_unregistered_name(section):
    values = load_recipe("protonet-folder").model_dump(mode="json")
    assert Recipe.from_run(values, "run") == load_recipe("protonet-folder")
    values[section]["name"] = "mine"
    with pytest.raises(InputError, match=r"'mine'.*Use the script that registers it"):
        Recipe.from_run(values, "run")
