"""Every shipped image recipe is built, and one for each method and backbone is trained."""

import json
import math
from pathlib import Path

import pytest
import torch
from research_helpers import IMAGE_RECIPES, get_small_overrides

from handful import Run, train_recipe
from handful.research.experiments.image_tasks import plan_image_tasks
from handful.research.recipes.loading import load_recipe
from handful.research.training.parameter_selection import validate_module_names


def select_covering_recipes():
    """Select recipes until each method, inner method and backbone occurs in one of them."""
    selected = []
    covered = set()
    for name in sorted(IMAGE_RECIPES, key=lambda name: not name.endswith("omniglot")):
        recipe = load_recipe(name)
        components = {(recipe.method.name, recipe.classifier.name), recipe.backbone.name}
        if not components <= covered:
            selected.append(name)
            covered |= components
    return selected


TRAINED_RECIPES = select_covering_recipes()


@pytest.mark.parametrize("name", sorted(set(IMAGE_RECIPES) - set(TRAINED_RECIPES)))
def test_recipe_builds_model_with_finite_loss(name, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HANDFUL_CACHE", str(tmp_path.parent / "shared-pixel-cache"))
    recipe = load_recipe(name, get_small_overrides(name))
    plan = plan_image_tasks(recipe, data, tmp_path, torch.device("cpu"))
    validate_module_names(plan.model, recipe.train)
    for batch in plan.model.split_batch(plan.source.sample(range(1))):
        assert all(loss.isfinite() for loss in plan.model.loss(batch).values())


@pytest.fixture(scope="module", params=TRAINED_RECIPES)
def run(request, data, tmp_path_factory):
    """A run of four steps, with at most two inner steps."""
    name = request.param
    changes = {"train.steps": 4, "mixing.start": 2, "validation.episodes": 2}
    recipe = load_recipe(name)
    section = "inner" if recipe.inner else "method"
    if "test_steps" in recipe.classifier.options:
        changes |= {f"{section}.steps": 2, f"{section}.test_steps": 2}
    output_directory = tmp_path_factory.mktemp("shipped") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HANDFUL_CACHE", str(tmp_path_factory.getbasetemp() / "shared-pixel-cache"))
        train_recipe(name, data, output_directory, get_small_overrides(name, changes), device="cpu")
    return Run.open(output_directory)


def test_training_logs_finite_loss(run: Run):
    assert math.isfinite(run.read_records()[-1]["loss"]["main"])


def test_evaluate_reproduces_logged_validation_accuracy(run: Run, handful):
    options = ("--queries=3", "--episodes=2", "--split=val", "--json")
    [result] = json.loads(handful("evaluate", run.directory, *options).out)
    assert result["method"] == run.recipe.method.name
    assert result["accuracy"] == pytest.approx(run.read_records()[-1]["validation"]["accuracy"])


def test_classify_defaults_to_method_of_run(run: Run, handful, examples, photos):
    command = ("classify", examples, photos, "--encoder", run.directory)
    default_rows = handful(*command).rows
    ridge_rows = handful(*command, "--method=ridge").rows
    assert default_rows == handful(*command, "--method", run.recipe.method.name).rows != ridge_rows
    expected_labels = [Path(row["path"]).parent.name for row in default_rows]
    assert [row["label"] for row in ridge_rows] == expected_labels


def test_evaluate_on_directory_defaults_to_method_of_run(run: Run, handful, examples):
    options = ("--ways=3", "--queries=2", "--episodes=2", "--json")
    [result] = json.loads(handful("evaluate", examples, "--encoder", run.directory, *options).out)
    assert result["method"] == run.recipe.method.name


def test_overrides_do_not_mutate_cached_recipe():
    expected = load_recipe("tadam-fc100")
    load_recipe("tadam-fc100", {"train.steps": 1, "method.scale": 99})
    assert load_recipe("tadam-fc100") == expected
