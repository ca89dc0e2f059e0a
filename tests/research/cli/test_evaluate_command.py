"""`handful evaluate` on one target, and the names that `handful list` offers for it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from research_helpers import make_gaussian_clusters

from handful import Run
from handful.cli import display

LEGACY_RUN = Path(__file__).parents[2] / "fixtures" / "run-v1"
SHORT_EVALUATION = ("--queries=3", "--episodes=30", "--json")

# Runs the command in a new process, and fails if that imported torch.
WITHOUT_TORCH_SCRIPT = """
import sys
from handful.cli.main import main
try:
    main()
finally:
    assert "torch" not in sys.modules
"""


def parse_untimed_results(text):
    return [result | {"seconds": 0} for result in json.loads(text)]


@pytest.fixture
def feature_file(tmp_path):
    data = make_gaussian_clusters(noise=1.2)
    np.savez(tmp_path / "features.npz", features=data.x, labels=data.y)
    return tmp_path / "features.npz"


def test_scores_are_identical_in_new_process(train, handful, tmp_path):
    overrides = {"method.neighbours": 1, "train.steps": 2, "train.validate_every": 0}
    train(recipe="team-cifar-fs", changes=overrides)
    arguments = ["evaluate", tmp_path / "run", *SHORT_EVALUATION]
    stdout = subprocess.check_output([sys.executable, "-m", "handful", *arguments])
    assert parse_untimed_results(stdout) == parse_untimed_results(handful(*arguments).out)
    assert Run.open(tmp_path / "run").load().head.metric.neighbours == 1


def test_saved_model_is_scored_without_torch(handful, tiny_encoder, examples, photos, tmp_path):
    assert handful("fit", examples, "-o", tmp_path / "model", "--device=cpu").status == 0
    arguments = ["evaluate", tmp_path / "model", "--data", photos, "--device=cpu", "--json"]
    stdout = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH_SCRIPT, *arguments])
    assert json.loads(stdout)[0]["accuracy"] == 1


def test_missing_run_data_error_names_data_option(handful):
    assert "Pass its new path as --data" in handful("evaluate", LEGACY_RUN).err


def test_methods_are_paired_on_same_episodes(handful, feature_file):
    methods = "protonet,team,team:metric=false:bisim=false"
    outcome = handful("evaluate", feature_file, "--method", methods, "--json")
    protonet, team, ablation = json.loads(outcome.out)
    assert [protonet[key] for key in ("ways", "shots", "queries", "episodes")] == [5, 1, 15, 1000]
    assert [result["transductive"] for result in (protonet, team, ablation)] == [False, True, False]
    assert team["metrics"]["difference"] == pytest.approx(team["accuracy"] - protonet["accuracy"])
    assert 0 < team["metrics"]["difference_ci95"] < team["ci95"]
    assert team["metrics"]["guarded"] == 0
    assert ablation["metrics"]["difference_ci95"] < 1e-4


@pytest.mark.parametrize("option", ["--seed=1", "--imbalance=2", "--shots=5", "--ways=9"])
def test_episode_option_changes_scores(handful, feature_file, option):
    arguments = ("evaluate", feature_file, *SHORT_EVALUATION, "--per-episode")
    [default] = json.loads(handful(*arguments).out)
    [changed] = json.loads(handful(*arguments, option).out)
    assert changed["per_episode"] != default["per_episode"]


def test_terminal_output_is_formatted_as_table(handful, feature_file, monkeypatch):
    monkeypatch.setattr(display, "is_terminal", lambda: True)
    stdout = handful("evaluate", feature_file, "--method=ridge,team", "--episodes=10").out
    assert stdout.count("±") == 3
    assert "transductive" in stdout


def test_image_directory_scores_equal_feature_file_scores(handful, tiny_encoder, data, tmp_path):
    handful("embed", data, "--output", tmp_path / "features.npz")
    expected = handful("evaluate", tmp_path / "features.npz", *SHORT_EVALUATION).out
    actual = handful("evaluate", data, *SHORT_EVALUATION).out
    assert parse_untimed_results(actual) == parse_untimed_results(expected)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": np.ones((2, 2)), "labels": np.array([{}, {}])}, "allow_pickle=False"),
        ({"features": np.ones((2, 2))}, "labels"),
        ({"features": np.ones((2, 2)), "labels": np.arange(3)}, "labels [3]"),
        ({"features": np.full((2, 2), np.nan), "labels": np.arange(2)}, "NaN"),
    ],
)
def test_invalid_feature_file_is_rejected(handful, tmp_path, arrays, message):
    np.savez(tmp_path / "invalid.npz", **arrays)
    outcome = handful("evaluate", tmp_path / "invalid.npz")
    assert outcome.status == 1
    assert message in outcome.err


def test_per_episode_scores_are_printed_only_on_request(handful, feature_file):
    arguments = ("evaluate", feature_file, "--episodes=7", "--json")
    [summary] = json.loads(handful(*arguments).out)
    [detailed] = json.loads(handful(*arguments, "--per-episode").out)
    assert "per_episode" not in summary
    assert len(detailed["per_episode"]) == 7
    assert np.mean(detailed["per_episode"]) == pytest.approx(summary["accuracy"])


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("methods", "team"),
        ("recipes", "protonet-omniglot"),
        ("encoders", "default"),
        ("datasets", "cifar-fs"),
    ],
)
def test_list_prints_same_entries_as_json_and_csv(handful, kind, name):
    entries = json.loads(handful("list", kind, "--json").out)
    assert {entry["name"]: entry["summary"] for entry in entries}[name]
    expected = [{key: value or "not measured" for key, value in entry.items()} for entry in entries]
    assert handful("list", kind).rows == expected
