"""`evaluate` with several runs, several shot counts, and other data sets."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import create_color_image, save_image, write_classes
from research_helpers import get_small_overrides, make_gaussian_clusters

from handful import LabelledSet, Run, train_recipe
from handful.cli import display
from handful.registry import DATASETS
from handful.research.comparison import method_comparison
from handful.research.comparison.generalised_task import GeneralisedTask
from handful.research.comparison.run_comparison import compare_runs
from handful.research.evaluation.generalised import evaluate_generalised
from handful.research.experiments import data_splits

FEW_EPISODES = ("--queries=3", "--episodes=20")
TWO_STEPS = {"train.steps": 2, "train.validate_every": 0}
TINY_NETWORK = {"data.size": 16, "backbone.width": 4}


@pytest.fixture(scope="module")
def get_run(data, tmp_path_factory):
    """A function that returns the directory of a tiny run, which is trained once per module."""
    root = tmp_path_factory.mktemp("runs")
    directories = {}

    def get_or_train_run(changes=None, recipe="protonet-folder", data=data):
        key = repr((changes or {}, recipe, data))
        if key not in directories:
            defaults = TWO_STEPS if data is None else TWO_STEPS | TINY_NETWORK
            overrides = get_small_overrides(recipe, defaults | (changes or {}))
            directory = root / str(len(directories))
            train_recipe(recipe, data, directory, overrides, device="cpu")
            directories[key] = directory
        return directories[key]

    return get_or_train_run


@pytest.fixture
def mixed_runs(get_run):
    """Two seeds of protonet, and one run of team."""
    return [get_run(), get_run({"seed": 1}), get_run({"method.name": "team"})]


@pytest.fixture
def sinusoid_runs(get_run):
    return [get_run({"train.shots": shots}, "maml-sinusoid", None) for shots in (2, 3)]


@pytest.fixture
def zero_shot_runs(tiny_encoder, data, tmp_path):
    table = tmp_path / "attributes.csv"
    table.write_text("".join(f"class {index},{index},{index % 4}\n" for index in range(15)))
    overrides = {"data.name": "folder", "data.attributes": str(table), "data.holdout": 1}
    overrides |= {"method.attribute_hidden": 8, "method.relation_hidden": 8, "train.steps": 2}
    directories = [tmp_path / "a", tmp_path / "b"]
    for seed, directory in enumerate(directories):
        train_recipe("relation-zero-shot-cub100", data, directory, overrides | {"seed": seed})
    return directories


def evaluate_as_json(handful, *arguments):
    result = handful("evaluate", *arguments, "--json", "--per-episode")
    assert result.status == 0, result.err
    return json.loads(result.out)


def count_calls(monkeypatch):
    """Return a live counter of the calls that decode images, encode them and score episodes."""
    counts = Counter()

    def wrap_function(owner, name):
        original = getattr(owner, name)

        def count_and_call(*arguments):
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, count_and_call)

    wrap_function(data_splits, "decode_classes")
    wrap_function(LabelledSet, "encode_inputs")
    wrap_function(method_comparison, "evaluate")
    return counts


def test_runs_that_differ_only_in_seed_form_one_row(handful, mixed_runs):
    seed_0, seed_1, team = mixed_runs
    rows = evaluate_as_json(handful, seed_1, team, seed_0, "--shots=1,5", *FEW_EPISODES)
    assert [(row["name"], row["shots"], row["seeds"], row["transductive"]) for row in rows] == [
        ("protonet", 1, [0, 1], False),
        ("team", 1, [0], True),
        ("protonet", 5, [0, 1], False),
        ("team", 5, [0], True),
    ]


@pytest.mark.parametrize("shots", [1, 5])
def test_row_statistics_match_separate_evaluations(handful, mixed_runs, shots):
    rows = evaluate_as_json(handful, *mixed_runs, "--shots=1,5", *FEW_EPISODES)
    protonet_row, team_row = (row for row in rows if row["shots"] == shots)
    separate_rows = [
        evaluate_as_json(handful, run, "--shots", shots, *FEW_EPISODES)[0] for run in mixed_runs
    ]
    seed_0, seed_1, team = (np.array(row["per_episode"]) for row in separate_rows)
    assert separate_rows[0].keys() < protonet_row.keys()
    assert protonet_row["per_episode"] == pytest.approx((seed_0 + seed_1) / 2)
    assert protonet_row["seed_sd"] == pytest.approx(abs(seed_0.mean() - seed_1.mean()) / 2**0.5)
    assert (team_row["per_episode"], team_row["seed_sd"]) == (team.tolist(), None)
    differences = team - (seed_0 + seed_1) / 2
    expected_ci95 = 1.96 * differences.std(ddof=1) / 20**0.5
    assert team_row["metrics"]["difference"] == pytest.approx(differences.mean())
    assert team_row["metrics"]["difference_ci95"] == pytest.approx(expected_ci95)


def test_images_are_decoded_once_per_size_and_encoded_once_per_run(handful, get_run, monkeypatch):
    runs = [get_run(), get_run({"seed": 1}), get_run({"data.size": 20})]
    counts = count_calls(monkeypatch)
    evaluate_as_json(handful, *runs, "--shots=1,2,5", "--method=own,ridge", *FEW_EPISODES)
    assert counts == {"decode_classes": 2, "encode_inputs": 3, "evaluate": 18}


def test_row_names_include_method_and_differing_settings(handful, get_run):
    runs = [get_run(), get_run({"data.size": 20})]
    rows = evaluate_as_json(handful, *runs, "--method=own,ridge", *FEW_EPISODES)
    assert [row["name"] for row in rows] == [
        "protonet (data.size=16)",
        "ridge on protonet (data.size=16)",
        "protonet (data.size=20)",
        "ridge on protonet (data.size=20)",
    ]


def test_generalised_evaluation_shares_one_encoding_between_shot_counts(
    handful, get_run, monkeypatch
):
    run = Run.open(get_run({"data.holdout": 2}))
    counts = count_calls(monkeypatch)
    rows = evaluate_as_json(handful, run.directory, "--generalised", "--shots=3,1", "--draw=1")
    assert counts["encode_inputs"] == 1
    assert [row["shots"] for row in rows] == [3, 1]
    split_files = run.list_split_files(["train", "test"])
    for row in rows:
        task = GeneralisedTask.from_split_files(split_files, "test", row["shots"], 1)
        features = task.data.encode_inputs(run.load_backbone(), "cpu")
        arguments = task.build_evaluation_arguments(features)
        expected = evaluate_generalised(run.load().head, *arguments, "cpu")
        assert row["per_episode"] == expected.per_episode.tolist()


def test_generalised_table_has_base_novel_and_harmonic_mean_columns(handful, get_run):
    run = get_run({"data.holdout": 2})
    table = handful("evaluate", run, "--generalised", "--table=markdown").out
    assert table.splitlines()[0].replace(" ", "").endswith("|1-shot|base|novel|H|")
    assert "among all 10 training and test classes" in table


@pytest.mark.parametrize("style", ["markdown", "latex", "csv"])
def test_compare_runs_renders_same_table_as_command(handful, get_run, style):
    runs = [get_run(), get_run({"seed": 1}), get_run({"backbone.width": 8})]
    table = compare_runs([Run.open(runs[0]), *runs[1:]], shots=(1, 5), queries=3, episodes=20)
    names = [row.name for row in table.rows]
    assert names == ["protonet (conv4 width=4)", "protonet (conv4 width=8)"]
    stdout = handful("evaluate", *runs, "--shots=1,5", *FEW_EPISODES, "--table", style).out
    assert stdout == table.text(style)
    assert f"{100 * table.rows[1].results[1].mean:.2f}" in stdout


def test_piped_comparison_has_row_per_method_and_shot_count(handful, mixed_runs):
    rows = handful("evaluate", *mixed_runs, "--shots=1,5", *FEW_EPISODES).rows
    expected = [("protonet", "1"), ("team", "1"), ("protonet", "5"), ("team", "5")]
    assert [(row["name"], row["shots"]) for row in rows] == expected


def test_terminal_comparison_has_table_per_shot_count(handful, mixed_runs, monkeypatch):
    monkeypatch.setattr(display, "is_terminal", lambda: True)
    monkeypatch.setenv("COLUMNS", "200")
    result = handful("evaluate", *mixed_runs, "--shots=1,5", *FEW_EPISODES)
    assert result.out.count("2, sd") == 2
    assert result.out.count("transductive") == 2
    assert result.out.count("conv4 width=4") == 4
    assert "20 episodes, 5-way 5-shot, 3 queries per class" in result.err


def test_feature_file_table_matches_single_evaluation(handful, tmp_path):
    data = make_gaussian_clusters(noise=1.2)
    np.savez(tmp_path / "features.npz", features=data.x, labels=data.y)
    command = ("evaluate", tmp_path / "features.npz", "--method=protonet,team", *FEW_EPISODES)
    expected = [
        f"{100 * float(row['accuracy']):.2f}" for row in handful(*command, "--shots=5").rows
    ]
    rows = handful(*command, "--shots=1,5", "--table=csv").rows
    assert [row["5-shot"] for row in rows] == expected != []


def test_generated_tasks_of_different_sizes_require_explicit_sizes(handful, sinusoid_runs):
    assert "Pass --shots and --queries" in handful("evaluate", *sinusoid_runs).err


def test_generated_task_comparison_matches_separate_evaluation(handful, sinusoid_runs):
    rows = evaluate_as_json(handful, *sinusoid_runs, "--shots=2,4", "--episodes=4")
    [expected] = evaluate_as_json(handful, sinusoid_runs[1], "--shots=4", "--episodes=4")
    assert rows[3]["per_episode"] == expected["per_episode"]


def test_regression_table_caption_names_squared_error(handful, sinusoid_runs):
    table = handful("evaluate", *sinusoid_runs, "--shots=2", "--episodes=4", "--table=latex").out
    assert "Squared error on 4 test tasks of sinusoid" in table


def test_runs_on_different_datasets_are_rejected(handful, get_run, sinusoid_runs):
    result = handful("evaluate", get_run(), sinusoid_runs[0])
    assert "on folder, and the other on sinusoid" in result.err


def test_fixed_head_sets_default_ways_for_all_runs(handful, get_run):
    runs = [get_run(), get_run({"method.name": "maml"})]
    rows = evaluate_as_json(handful, *runs, "--queries=2", "--episodes=2")
    assert [row["ways"] for row in rows] == [3, 3]


def test_run_with_fixed_novel_shots_has_note(handful, get_run):
    runs = [get_run(), get_run({"novel.shots": 2})]
    rows = evaluate_as_json(handful, *runs, "--shots=2", "--draw=0", *FEW_EPISODES)
    assert [row["notes"] for row in rows] == [[], ["novel shots seen in training"]]


@pytest.mark.parametrize(
    ("changes_per_run", "options", "message"),
    [
        ([{}, {}], [], "the same recipe and the same seed"),
        ([{}, {"novel.shots": 2}], [], "add --shots 2 --draw 0"),
        ([{"novel.shots": 1}, {"novel.shots": 2}], [], "different fixed novel shots"),
        ([{}, {"novel.shots": 2}], ["--shots=2,5", "--draw=0"], "--shots must be 2"),
        ([{"method.name": "maml"}, {"method.name": "maml", "train.ways": 2}], [], "3 and 2 ways"),
        ([{}, {"method.name": "maml"}], ["--ways=5"], "fixed head for 3 classes"),
        ([{"data.holdout": 2}, {"data.holdout": 3}], ["--generalised"], "data.holdout 2 and 3"),
        ([{}, {"seed": 1}], ["--shots=1,18"], "needs 21 images"),
        ([{"method.name": "maml"}, {}], ["--method=maml"], "must be trained"),
    ],
)
def test_incompatible_runs_are_rejected_before_encoding(
    handful, get_run, monkeypatch, changes_per_run, options, message
):
    runs = [get_run(changes) for changes in changes_per_run]
    counts = count_calls(monkeypatch)
    result = handful("evaluate", *runs, *FEW_EPISODES, *options)
    assert result.status > 0
    assert result.out == ""
    assert counts["evaluate"] == counts["encode_inputs"] == 0
    assert message in result.err
    assert any(str(run) in result.err for run in runs)


def test_zero_shot_runs_are_paired_by_class(handful, zero_shot_runs):
    [row] = handful("evaluate", *zero_shot_runs, "--table=csv").rows
    assert (row["seeds"], row["pretrained"]) == ("2", "true")
    assert row["zero-shot"] == row["zero-shot T1"]
    table = handful("evaluate", *zero_shot_runs, "--table=markdown").out
    assert "among all 5 test classes" in table


def test_zero_shot_runs_reject_few_shot_comparison(handful, get_run, zero_shot_runs):
    assert "one is zero-shot" in handful("evaluate", get_run(), *zero_shot_runs).err
    assert "takes no --shots" in handful("evaluate", *zero_shot_runs, "--shots=1,5").err


def test_runs_with_different_splits_are_rejected(handful, get_run, tmp_path):
    split = Run.open(get_run()).split
    split_path = tmp_path / "split.json"
    split_path.write_text(json.dumps(split | {"val": split["test"], "test": split["val"]}))
    result = handful("evaluate", get_run(), get_run({"data.split": str(split_path)}))
    assert "their test classes differ" in result.err


def test_run_on_data_copy_is_paired_only_if_images_are_identical(handful, get_run, data, tmp_path):
    data_copy = shutil.copytree(data, tmp_path / "copy")
    arguments = (get_run(), get_run({"seed": 1}, data=data_copy), *FEW_EPISODES)
    assert evaluate_as_json(handful, *arguments)[0]["seeds"] == [0, 1]
    class_name = Run.open(get_run()).split["test"][0]
    save_image(create_color_image((0, 0, 0)), data_copy / class_name / "0.png")
    assert f"hold different images of {class_name}" in handful("evaluate", *arguments).err
    assert handful("evaluate", *arguments, "--data", data).status == 0


def test_cross_domain_evaluation_uses_run_preprocessing(handful, get_run, data, tmp_path):
    run = get_run()
    other = tmp_path / "other"
    for index, class_name in enumerate(Run.open(run).split["test"]):
        shutil.copytree(data / class_name, other / f"new {index}")
    [expected] = evaluate_as_json(handful, run, *FEW_EPISODES)
    [row] = evaluate_as_json(handful, run, "--dataset=folder", "--data", other, *FEW_EPISODES)
    assert row["per_episode"] == expected["per_episode"]
    assert (row["trained_on"], row["tested_on"], row["notes"]) == (data.name, "other", [])


def test_cross_domain_table_marks_run_with_class_overlap(handful, get_run, tmp_path):
    test_classes = DATASETS["cub100"].load().split()["test"]
    color = (90, 120, 150)
    test_data = write_classes(tmp_path / "birds", dict.fromkeys(test_classes, color), count=2)
    respelt_classes = [
        f"0{index}.{name.replace('_', ' ').upper()}" for index, name in enumerate(test_classes[:15])
    ]
    train_data = write_classes(tmp_path / "train", dict.fromkeys(respelt_classes, color), count=4)
    options = ("--dataset=cub100", "--data", test_data, "--queries=1", "--episodes=2")
    result = handful("evaluate", get_run(), get_run(data=train_data), *options, "--table=markdown")
    assert result.err.count("was trained on 5 of the 25 classes scored") == 1
    assert "<sup>a</sup> Trained on 5 of the 25 classes scored." in result.out
    assert ["<sup>" in line for line in result.out.splitlines()[2:4]] == [False, True]
    assert "the test classes of cub100" in result.out


def test_run_as_encoder_of_its_training_classes_has_note(handful, get_run, data):
    run = get_run({"train.validate_every": 2})
    result = handful("evaluate", data, "--encoder", run, *FEW_EPISODES, "--table=csv")
    assert result.rows[0]["notes"] == "trained on 5 and validated on 5 of the 15 classes scored"
    assert "no fair test" in result.err


def test_interrupted_run_has_note(handful, get_run, data, tmp_path):
    overrides = get_small_overrides("protonet-folder", TWO_STEPS | TINY_NETWORK | {"seed": 1})
    train_recipe("protonet-folder", data, tmp_path / "run", overrides, stop=lambda: True)
    [row] = evaluate_as_json(handful, get_run(), tmp_path / "run", *FEW_EPISODES)
    assert row["notes"] == ["training had not finished"]


def test_early_stopped_run_is_finished(get_run):
    run = Run.open(get_run({"train.steps": 200, "train.validate_every": 1, "train.patience": 2}))
    assert run.read_records()[-1]["step"] < 200
    assert run.is_finished()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--shots=1,five", 2, "takes integers"),
        ("--shots=1,0", 2, "at least 1"),
        ("--table=csv --json", 2, "not both"),
        ("--dataset=cub10 --data={data}", 2, "Did you mean 'cub100'"),
        ("--dataset=cub100", 2, "needs its directory"),
        ("--dataset=sinusoid --data={data}", 2, "takes images"),
        ("--dataset=cub100 --data={data}", 1, "pass --dataset folder"),
        ("--dataset=folder --data={data} --split=val", 2, "has no split"),
        ("--dataset=folder --data={data} --generalised", 2, "takes no --dataset"),
        ("{data}", 1, "only runs can be evaluated together"),
    ],
)
def test_evaluate_rejects_invalid_arguments(handful, get_run, data, arguments, status, message):
    words = [word.format(data=data) for word in arguments.split()]
    result = handful("evaluate", get_run(), *words)
    assert result.status == status
    assert message in result.err
