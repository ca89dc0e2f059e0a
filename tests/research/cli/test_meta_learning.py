"""Generated tasks, fixed heads and MetaGAN's options, through the commands."""

import gc
import json

import pytest
import torch
from research_helpers import are_weights_equal, load_best_weights, make_pattern_images

from handful import EpisodeSampler, Maml, Run, Schedule, StridedConv4, evaluate, plot
from handful import train as train_learner
from handful.cli import display

ONE_STEP = {"train.steps": 1, "train.validate_every": 1, "validation.episodes": 2}
MEASURES = {"maml-sinusoid": "squared_error", "maml-navigation": "return"}


@pytest.fixture
def sinusoid_run(train, tmp_path):
    assert train(recipe="maml-sinusoid", changes=ONE_STEP).status == 0
    return tmp_path / "run"


@pytest.fixture
def two_way_run(train, tmp_path):
    """The directory of a MAML run, whose head is fixed at two classes."""
    assert train(recipe="maml-omniglot", changes=ONE_STEP | {"train.ways": 2}).status == 0
    return tmp_path / "run"


@pytest.mark.parametrize(("recipe", "measure"), MEASURES.items())
def test_generated_task_scores_are_paired_and_deterministic(
    train, handful, tmp_path, monkeypatch, recipe, measure
):
    assert train(recipe=recipe, changes=ONE_STEP).status == 0
    run = Run.open(tmp_path / "run")
    arguments = ("evaluate", tmp_path / "run", "--episodes=2", "--method=maml:test_steps=0,maml")
    unadapted, adapted = json.loads(handful(*arguments, "--json").out)
    assert (adapted["accuracy"], adapted["shots"]) == (None, run.recipe.train.shots)
    expected_difference = adapted["metrics"][measure] - unadapted["metrics"][measure]
    assert adapted["metrics"]["difference"] == pytest.approx(expected_difference)
    assert json.loads(handful(*arguments, "--json").out)[1]["metrics"] == adapted["metrics"]
    monkeypatch.setattr(display, "is_terminal", lambda: True)
    assert f"{adapted['metrics'][measure]:.2f} ±" in handful(*arguments).out


@pytest.mark.parametrize(
    ("recipe", "options"), [("maml-sinusoid", []), ("maml-navigation", ["--set=episodes=2"])]
)
def test_generated_task_figures_train_baseline_and_render(
    train, handful, tmp_path, recipe, options
):
    assert train(recipe=recipe, changes=ONE_STEP).status == 0
    run_directory = tmp_path / "run"
    for name, figure_options in [(recipe, options), ("learning-curve", [])]:
        figure_path = tmp_path / f"{name}.png"
        outcome = handful("plot", name, run_directory, "-o", figure_path, *figure_options)
        assert outcome.status == 0, outcome.err
        assert figure_path.read_bytes().startswith(b"\x89PNG")
    baseline = Run.open(run_directory / "baselines" / "pretrained")
    assert baseline.recipe.method.options["steps"] == 0


def test_generated_task_run_rejects_ways(handful, sinusoid_run):
    assert "take only --shots" in handful("evaluate", sinusoid_run, "--ways=3").err


def test_generated_task_run_rejects_images(handful, sinusoid_run, examples):
    outcome = handful("classify", examples, examples, "--encoder", sinusoid_run)
    assert "cannot take images" in outcome.err


def test_non_finite_score_is_null_in_json(handful, sinusoid_run):
    outcome = handful("evaluate", sinusoid_run, "--episodes=4", "--method=maml:rate=1e6", "--json")
    [result] = json.loads(outcome.out, parse_constant=pytest.fail)
    assert result["metrics"] == {"squared_error": None, "squared_error_ci95": None, "diverged": 4}
    assert "diverged in 4 of 4 tasks" in outcome.err


def test_fixed_head_sets_default_ways(handful, two_way_run):
    assert handful("evaluate", two_way_run, "--queries=2", "--episodes=2").rows[0]["ways"] == "2"


def test_fixed_head_rejects_other_class_count(handful, two_way_run, examples):
    for arguments in (
        ("evaluate", two_way_run, "--ways=3", "--queries=2"),
        ("classify", examples, examples, "--encoder", two_way_run),
    ):
        outcome = handful(*arguments)
        assert (outcome.status, outcome.out) == (2, "")
        assert "fixed head for 2 classes" in outcome.err


@pytest.mark.parametrize(
    ("recipe", "method"),
    [
        ("reptile-omniglot", "reptile"),
        ("metagan-maml-omniglot", "metagan"),
        ("metagan-omniglot", "metagan"),
        ("relation-omniglot", "relation"),
    ],
)
def test_transductive_option_is_reported_per_method(train, handful, tmp_path, recipe, method):
    train(recipe=recipe, changes={"train.steps": 1, "train.validate_every": 0})
    methods = f"--method={method},{method}:transductive=true"
    rows = handful("evaluate", tmp_path / "run", "--queries=2", "--episodes=2", methods).rows
    assert [row["transductive"] for row in rows] == ["false", "true"]


def test_metagan_excludes_unlabelled_classes_from_base_classes(train, tmp_path):
    overrides = ONE_STEP | {"train.ways": 2}
    train(recipe="metagan-omniglot", changes=overrides | {"semi.unlabelled_classes": 0.4})
    train(recipe="metagan-omniglot", output="labelled", changes=overrides)
    assert Run.open(tmp_path / "run").inputs.base_classes == 3
    assert not are_weights_equal(
        load_best_weights(tmp_path / "run"), load_best_weights(tmp_path / "labelled")
    )


def test_supervised_method_rejects_unlabelled_classes(train):
    outcome = train(changes={"semi.unlabelled_classes": 0.4})
    assert "cannot learn from unlabelled tasks" in outcome.err


def test_mann_figure_has_curves_and_bars(train, tmp_path):
    overrides = ONE_STEP | {"train.steps": 2, "validation.queries": 10}
    train(recipe="mann-omniglot", changes=overrides)
    curves, bars = plot("mann-appearances", tmp_path / "run", episodes=4).axes
    assert len(bars.patches) == 6
    assert len(curves.lines[0].get_xdata()) == 2


def test_metagan_samples_figure_has_support_and_sample_grids(train, tmp_path):
    train(recipe="metagan-omniglot", changes=ONE_STEP)
    supports, samples = plot("metagan-samples", tmp_path / "run", tasks=2, samples=3).axes
    assert supports.images[0].get_array().shape == (51, 126, 3)
    assert samples.images[0].get_array().shape == (51, 76, 3)


def test_metagan_boundary_figure_adds_generated_points():
    baseline, metagan = plot("metagan-boundary", steps=3).axes
    assert len(metagan.collections) == len(baseline.collections) + 1


def test_maml_does_not_leak_tensors_between_steps():
    learner = Maml(StridedConv4(1, width=2), (2,), 3)
    sampler = EpisodeSampler(make_pattern_images(), 3, 1, 1)
    tensor_counts = []

    def validate_and_count_tensors():
        scores = evaluate(learner, sampler, 2, "cpu")
        tensor_counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
        return scores

    schedule = Schedule(steps=9, validate_every=3)
    gc.collect()
    gc.disable()  # A reference cycle would retain whole autograd graphs until a collection.
    try:
        train_learner(learner, sampler, schedule, validate_and_count_tensors, device="cpu")
    finally:
        gc.enable()
    assert tensor_counts[-1] <= tensor_counts[1]
