"""Fixed novel shots, the generalised test and unlabelled images, through the commands."""

import json
import shutil

import pytest
import torch
from helpers import create_color_image, save_image
from research_helpers import are_weights_equal, get_small_overrides, load_best_weights

from handful import Run
from handful.research.experiments.image_tasks import plan_image_tasks
from handful.research.recipes.loading import load_recipe

SHORT_EVALUATION = ("--queries=3", "--episodes=4", "--json")
TWO_STEPS = {"train.steps": 2, "train.validate_every": 0}


def build_plan(recipe_name, overrides, data_directory, output_directory):
    recipe = load_recipe(recipe_name, get_small_overrides(recipe_name, overrides))
    return plan_image_tasks(recipe, data_directory, output_directory, torch.device("cpu"))


@pytest.fixture
def fixed_shot_run(train, tmp_path):
    """The directory of a GCR run that was trained on the second pair of novel shots."""
    train(recipe="gcr-omniglot", changes=TWO_STEPS | {"novel.shots": 2, "novel.draw": 1})
    return tmp_path / "run"


def test_gcr_training_set_has_exact_novel_shot_count(data, tmp_path):
    plan = build_plan("gcr-omniglot", {"novel.shots": 2}, data, tmp_path)
    image_counts = dict(zip(plan.data.classes, plan.data.y.bincount().tolist(), strict=True))
    assert image_counts == {
        name: 18 if split_name == "train" else 2
        for split_name, classes in plan.run.split.items()
        for name in classes
    }


def test_gcr_weights_depend_on_novel_shots_but_not_queries(train, data, tmp_path):
    overrides = {"train.steps": 4, "validation.episodes": 2}
    train(recipe="gcr-omniglot", changes=overrides)
    split = Run.open(tmp_path / "run").split
    changed_data = shutil.copytree(data, tmp_path / "changed")
    shot, *queries = sorted((changed_data / split["test"][0]).iterdir())
    held_out = sorted((changed_data / split["train"][0]).iterdir())[-2:]
    for paths, expect_same in [(queries + held_out, True), ([shot], False)]:
        for path in paths:
            save_image(create_color_image((0, 0, 0)), path)
        train(
            "--overwrite",
            recipe="gcr-omniglot",
            output="other",
            data=changed_data,
            changes=overrides,
        )
        assert (
            are_weights_equal(
                load_best_weights(tmp_path / "run"), load_best_weights(tmp_path / "other")
            )
            == expect_same
        )


def test_fixed_shot_results_report_shots_and_setting(handful, fixed_shot_run):
    outcome = handful("evaluate", fixed_shot_run, "--method=gcr,protonet", *SHORT_EVALUATION)
    for result in json.loads(outcome.out):
        assert (result["shots"], result["draw"]) == (2, 1)
        assert result["metrics"]["setting"] == "novel shots seen in training"


def test_fixed_shot_run_rejects_other_shot_count(handful, fixed_shot_run):
    assert "--shots must be 2" in handful("evaluate", fixed_shot_run, "--shots=5").err


def test_fixed_shot_run_rejects_changed_test_files(handful, fixed_shot_run, data, tmp_path):
    changed_data = shutil.copytree(data, tmp_path / "changed")
    test_class = Run.open(fixed_shot_run).split["test"][0]
    save_image(create_color_image((0, 0, 0)), changed_data / test_class / "!first.png")
    assert "gained or lost files" in handful("evaluate", fixed_shot_run, "--data", changed_data).err


@pytest.mark.parametrize("method", ["gcr", "protonet", "matching", "relation"])
def test_generalised_test_averages_base_and_novel_accuracy(train, handful, tmp_path, method):
    train(recipe=f"{method}-omniglot", changes=TWO_STEPS | {"data.holdout": 4, "novel.shots": 2})
    options = ("--generalised", f"--method={method},ridge", "--json")
    result, ridge = json.loads(handful("evaluate", tmp_path / "run", *options).out)
    assert (result["ways"], result["shots"], result["queries"]) == (10, 2, 4)
    metrics = result["metrics"]
    assert result["accuracy"] == pytest.approx((metrics["base"] + metrics["novel"]) / 2)
    assert ridge["accuracy"] > 2 / result["ways"]


def test_generalised_test_maps_novel_classes_to_training_ids(train, handful, tmp_path):
    overrides = {"novel.shots": 5, "method.registration": False, "train.validate_every": 0}
    train(recipe="gcr-omniglot", changes=overrides)
    for split in ("val", "test"):
        outcome = handful("evaluate", tmp_path / "run", "--generalised", "--split", split, "--json")
        assert json.loads(outcome.out)[0]["metrics"]["novel"] > 0.5


def test_generalised_test_requires_held_out_images(train, handful, tmp_path):
    train(changes=TWO_STEPS)
    outcome = handful("evaluate", tmp_path / "run", "--generalised")
    assert outcome.status == 2
    assert "data.holdout" in outcome.err


def test_unlabelled_images_affect_team_but_not_protonet(train, handful, tmp_path):
    train(recipe="team-semi-cifar-fs", changes=TWO_STEPS)
    arguments = ("evaluate", tmp_path / "run", "--method=protonet,team:scale=100", "--json")
    arguments += ("--queries=3", "--episodes=200")
    protonet_few, team_few = json.loads(handful(*arguments, "--unlabelled=1").out)
    protonet_many, team_many = json.loads(handful(*arguments, "--unlabelled=12").out)
    assert protonet_few["accuracy"] == protonet_many["accuracy"]
    assert team_few["accuracy"] != team_many["accuracy"]


def test_method_option_can_disable_trained_module(train, handful, tmp_path):
    train(recipe="matching-fce-omniglot", changes=TWO_STEPS)
    options = ("--method=matching:fce=false", *SHORT_EVALUATION)
    assert handful("evaluate", tmp_path / "run", *options).status == 0


def test_method_option_cannot_enable_untrained_module(train, handful, tmp_path):
    train(recipe="matching-omniglot", changes=TWO_STEPS)
    options = ("--method=matching:fce=true", *SHORT_EVALUATION)
    assert "trained with them" in handful("evaluate", tmp_path / "run", *options).err


def test_plain_queries_restricts_augmentation_to_supports(data, tmp_path):
    def sample_first_episode(overrides):
        return build_plan("protonet-folder", overrides, data, tmp_path).source.sample(range(1))

    augmented = sample_first_episode({})
    unaugmented = sample_first_episode({"data.shift": 0, "data.flip": False})
    actual = sample_first_episode({"data.plain_queries": True})
    assert torch.equal(actual.support.x, augmented.support.x)
    assert torch.equal(actual.queries, unaugmented.queries)
    assert not torch.equal(actual.queries, augmented.queries)


def test_train_on_val_adds_validation_classes_to_base_classes(train, handful, data, tmp_path):
    default_split = build_plan("gcr-omniglot", {}, data, tmp_path / "default").run.split
    train(recipe="gcr-omniglot", changes=TWO_STEPS | {"data.train_on_val": True})
    run_directory = tmp_path / "run"
    run = Run.open(run_directory)
    assert run.split["train"] == default_split["train"] + default_split["val"]
    assert run.inputs.base_classes == len(run.split["train"])
    [result] = json.loads(handful("evaluate", run_directory, "--generalised", "--json").out)
    assert result["ways"] == run.inputs.classes
    assert "no val classes" in handful("evaluate", run_directory, "--split=val").err
