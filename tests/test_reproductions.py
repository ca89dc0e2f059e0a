"""The result files, the pages generated from them, and the experiment runner."""

import itertools
import json
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from research_helpers import get_small_overrides

from handful import EpisodeSampler, Run, evaluate
from handful.registry import METHODS, ZERO_SHOT_METHOD
from reproductions import pages, runner
from reproductions.result_store import (
    RESULTS_DIRECTORY,
    MissingResultError,
    ResultStore,
    RunSpec,
    StoredScore,
    decode_accuracies,
)
from reproductions.studies import leaderboard, team
from reproductions.verdicts import (
    SINGLE_SEED_MARGIN,
    PairedDifference,
    assess_gain,
    assess_percentages,
)

SMALL_SETTINGS = " ".join(
    f"{key}={value}" for key, value in get_small_overrides("protonet-folder").items()
)
RUN_SPEC = RunSpec("small", "protonet-folder", SMALL_SETTINGS)
TEST_OPTIONS = {"episodes": 9, "queries": 3}


def test_committed_pages_match_result_files():
    for path, text in pages.render_pages(RESULTS_DIRECTORY).items():
        assert text == path.read_text(encoding="utf-8")


def test_stored_accuracy_is_mean_of_episode_accuracies():
    records = [json.loads(path.read_text()) for path in RESULTS_DIRECTORY.glob("*.json")]
    scores = [
        score for record in records for score in record["scores"].values() if "accuracy" in score
    ]
    assert scores
    for score in scores:
        assert decode_accuracies(score["per_episode"]).mean() == pytest.approx(
            score["accuracy"], abs=2e-5
        )


def test_pages_without_results_show_no_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("reproductions.result_store.FIGURES_DIRECTORY", tmp_path)
    files = pages.render_pages(tmp_path)
    assert json.loads(files.pop(pages.SUMMARIES_PATH)) == {}
    for text in files.values():
        assert "Not run." in text
        assert "±" not in text


@pytest.mark.parametrize("full", [False, True])
def test_run_specs_have_valid_recipes_and_unique_names(full):
    recipes = {}

    class FakeResultStore(ResultStore):
        def get_scores(self, spec, methods, **options):
            assert recipes.setdefault(spec.name, spec.resolved_recipe) == spec.resolved_recipe
            cost = {"steps": [1], "seconds": 1}
            accuracies = np.array([[0.4, 0.6]])
            return [StoredScore(spec, "", cost, accuracies, False, defaultdict(lambda: 0.5))] * len(
                methods
            )

        def get_step_times(self, specs):
            return [{"pretrain": 0.05, "train": 0.1}] * len(specs)

        def embed_figure(self, name, *specs, file_stem=None):
            return name

    for _, builders in pages.STUDIES.values():
        for build_section in builders:
            with suppress(MissingResultError):
                build_section(FakeResultStore(None), full)
    assert {"tadam", "gcr", "reptile"} <= {recipe.method.name for recipe in recipes.values()}


def test_list_recipes_shows_result_or_not_measured(handful):
    record = json.loads((RESULTS_DIRECTORY / "protonet-omniglot.json").read_text())
    accuracy = record["scores"]["--episodes 600 --shots 1 --ways 5"]["accuracy"]
    results = {
        create_row["name"]: create_row["result"] for create_row in handful("list", "recipes").rows
    }
    assert results["protonet-omniglot"] == f"{accuracy:.1%}, 5-way 1-shot"
    assert results["protonet-mini-imagenet"] == "not measured"


def test_runner_computes_only_missing_results(data, tmp_path, monkeypatch):
    shutil.copytree(data, tmp_path / "folder")
    experiment_runner = runner.ExperimentRunner(
        tmp_path / "results", tmp_path, tmp_path / "runs", "cpu"
    )
    score = experiment_runner.get_score(RUN_SPEC, **TEST_OPTIONS)
    run = Run.open(tmp_path / "runs" / "small")
    parts = run.list_split_files(["test"])
    expected = evaluate(
        run.load(), EpisodeSampler(parts.decode_images(parts.select_files("test")), queries=3), 9
    )
    np.testing.assert_allclose(score.accuracies[0], expected.per_episode)

    monkeypatch.setattr(runner, "train_recipe", pytest.fail)
    assert (
        experiment_runner.get_score(RUN_SPEC, shots=2, **TEST_OPTIONS).arguments
        == "--episodes 9 --queries 3 --shots 2"
    )
    shutil.rmtree(tmp_path / "runs")
    assert experiment_runner.get_score(RUN_SPEC, **TEST_OPTIONS).estimate == score.estimate
    with pytest.raises(MissingResultError):
        ResultStore(tmp_path / "results").get_score(
            replace(RUN_SPEC, settings=f"{SMALL_SETTINGS} seed=1"), **TEST_OPTIONS
        )


def test_cpu_time_includes_logged_time_of_killed_process(data, tmp_path):
    shutil.copytree(data, tmp_path / "folder")
    experiment_runner = runner.ExperimentRunner(
        tmp_path / "results", tmp_path, tmp_path / "runs", "cpu"
    )
    run_directory = experiment_runner.train_run(RUN_SPEC).directory
    (cpu_time_path := run_directory / runner._CPU_TIME_FILE).unlink()
    (run_directory / "metrics.jsonl").write_text('{"step": 1, "seconds": 600}\n', "utf-8")
    with runner._record_cpu_time(cpu_time_path):
        assert not cpu_time_path.exists()
    assert 600 <= float(cpu_time_path.read_text("utf-8")) < 1200


def test_leaderboard_covers_all_few_shot_methods():
    assert {*leaderboard.TRAINED_METHODS, *leaderboard.HEADS} == METHODS.keys() - {ZERO_SHOT_METHOD}


def test_scale_to_budget_preserves_phase_ratio():
    spec = leaderboard.create_spec("team", *leaderboard.TRAINED_METHODS["team"])
    run = leaderboard.scale_to_budget(spec, {"pretrain": 0.01, "train": 0.06}).resolved_recipe
    assert 0.01 * run.pretraining_steps + 0.06 * run.train.steps == pytest.approx(
        leaderboard.BUDGET_SECONDS, abs=0.06
    )
    assert run.pretraining_steps == pytest.approx(3 * run.train.steps, abs=2)


def test_step_times_are_minimum_over_rounds_and_stored_together(data, tmp_path, monkeypatch):
    shutil.copytree(data, tmp_path / "folder")
    steps = runner._TIMED_STEPS
    one_round = [1] * steps + [2] * steps + [3] * steps
    durations = itertools.chain((10 * seconds for seconds in one_round), itertools.cycle(one_round))
    clock = itertools.accumulate(durations)
    monkeypatch.setattr(runner, "time", mock.Mock(process_time=lambda: next(clock)))
    base_spec = replace(RUN_SPEC, settings=f"{SMALL_SETTINGS} train.validate_every=0")
    specs = [base_spec.with_settings("pretrained", "pretrain.steps=5"), base_spec]
    step_times = runner.ExperimentRunner(
        tmp_path, tmp_path, tmp_path / "runs", "cpu"
    ).get_step_times(specs)
    assert step_times == [{"pretrain": 1, "train": 2}, {"train": 3}]
    assert ResultStore(tmp_path).get_step_times(specs) == step_times
    with pytest.raises(MissingResultError):
        ResultStore(tmp_path).get_step_times([*specs, RUN_SPEC])


def create_difference(accuracies):
    score = StoredScore(
        RUN_SPEC, "", {}, np.tile([0.1, -0.1], 5000) + np.array(accuracies)[:, None], False, {}
    )
    return PairedDifference.from_scores(score, replace(score, accuracies=0 * score.accuracies))


def test_significance_requires_episode_and_seed_margins():
    assert create_difference([0.005, 0.0051, 0.0049]).sign == 1
    assert create_difference([0.001, 0.001, 0.001]).sign == 0
    assert create_difference([0.05, 0.05, 0.005]).sign == 0
    assert create_difference([-0.02]).sign == -1
    assert create_difference([0.005]).sign == 0


def test_single_seed_margin_matches_team_ablation():
    groups = [
        team.get_score_over_seeds(
            ResultStore(RESULTS_DIRECTORY), variant, shots, False
        ).accuracies.mean(1)
        for variant in team.ROWS
        for shots in team.SHOTS
    ]
    measured = 1.96 * np.sqrt(2 * np.var(groups, axis=1, ddof=1).mean())
    assert measured == pytest.approx(SINGLE_SEED_MARGIN, abs=0.0005)


def test_verdicts_follow_tolerance_and_significance():
    assert assess_percentages("", [97.1, 99.5], [98.0, 99.0]).verdict == "Reproduced"
    assert assess_percentages("", [96.5, 99.5], [98.0, 99.0]).verdict == "Up to 1.5 points lower"
    gain, tie, loss = (create_difference([mean]) for mean in (0.02, 0.005, -0.02))
    verdicts = [
        assess_gain("", differences, "").verdict
        for differences in ([gain], [gain, loss], [tie], [loss])
    ]
    assert verdicts == [
        "Reproduced",
        "Partly reproduced",
        "No significant gain",
        "Not reproduced: a loss",
    ]
