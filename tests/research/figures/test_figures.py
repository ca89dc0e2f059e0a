import pytest
import torch
from PIL import Image
from research_helpers import make_gaussian_clusters

from handful import Run, plot
from handful.research.figures import relation_spiral, team_sparsity

TWO_STEPS = {"train.steps": 2, "train.validate_every": 1, "validation.episodes": 2}


def test_relation_module_outperforms_metrics_on_spiral():
    relation, *metrics = (
        accuracy for _, accuracy in relation_spiral.run_experiment(1200, 0).values()
    )
    assert relation > 0.9
    assert max(metrics) < relation - 0.15


def test_lmnn_downweights_noisy_dimension():
    data = make_gaussian_clusters(class_count=5, class_size=20, feature_count=4, noise=0.1)
    points = data.x + torch.tensor([3.0, 0, 0, 0]) * torch.randn(100, 1)
    diagonal = team_sparsity.fit_lmnn(points, data.y).diagonal()
    assert diagonal[0] < 0.1 * diagonal[1:].min()


@pytest.mark.parametrize(
    ("name", "recipe", "options"),
    [
        ("learning-curve", "protonet-folder", []),
        ("team-sparsity", "team-cifar-fs", []),
        ("relation-pca", "relation-omniglot", ["--set", "samples=8"]),
        ("tadam-film", "tadam-omniglot", []),
    ],
)
def test_plot_command_writes_figure(train, handful, tmp_path, name, recipe, options):
    train(recipe=recipe, changes=TWO_STEPS)
    assert handful("plot", name, tmp_path / "run", "-o", tmp_path / "a.png", *options).status == 0
    with Image.open(tmp_path / "a.png") as image:
        assert len(image.getcolors(10**6)) > 100


def test_film_figure_plots_conditioner_multipliers(train, tmp_path):
    train(recipe="tadam-omniglot", changes=TWO_STEPS)
    heights = [
        [bar.get_height() for bar in axes.patches]
        for axes in plot("tadam-film", tmp_path / "run").axes
    ]
    expected = Run.open(tmp_path / "run").load().conditioner.multipliers.abs().T
    torch.testing.assert_close(torch.tensor(heights).float(), expected)


def test_scale_figure_trains_each_scale_once(train, tmp_path):
    train(recipe="tadam-omniglot", changes=TWO_STEPS)
    [panel] = plot("tadam-scale", tmp_path / "run", scales=(5, 1), steps=2).axes
    assert panel.lines[0].get_xdata().tolist() == pytest.approx([1, 5])
    sweep = sorted((tmp_path / "run" / "scales").iterdir())
    modification_times = [(run / "best.safetensors").stat().st_mtime_ns for run in sweep]
    plot("tadam-scale", tmp_path / "run", scales=(5, 1), steps=2)
    assert modification_times == [(run / "best.safetensors").stat().st_mtime_ns for run in sweep]
    [reused_panel] = plot("tadam-scale", *sweep).axes
    assert reused_panel.lines[0].get_ydata().tolist() == panel.lines[0].get_ydata().tolist()


def test_scale_figure_retrains_only_unfinished_runs_without_checkpoint(train, tmp_path):
    train(recipe="tadam-omniglot", changes=TWO_STEPS)
    plot("tadam-scale", tmp_path / "run", scales=(5, 1), steps=2)
    finished, interrupted = sorted((tmp_path / "run" / "scales").iterdir())
    for run in (finished, interrupted):
        (run / "checkpoint.safetensors").unlink()
    (interrupted / "metrics.jsonl").write_text("")
    plot("tadam-scale", tmp_path / "run", scales=(5, 1), steps=2)
    assert [(run / "checkpoint.safetensors").exists() for run in (finished, interrupted)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("arguments", "needs_run", "message"),
    [
        (["tadam-flim"], False, "Did you mean 'tadam-film'"),
        (["tadam-film"], False, "needs one run"),
        (["tadam-film"], True, "needs a run of tadam"),
        (["relation-spiral"], True, "needs no run"),
        (["relation-spiral", "--set", "step=1"], False, "Did you mean 'steps'"),
        (["relation-spiral", "--set", "steps=0"], False, "steps"),
    ],
)
def test_plot_command_rejects_invalid_arguments(
    train, handful, tmp_path, arguments, needs_run, message
):
    if needs_run:
        train(changes=TWO_STEPS)
        arguments = [*arguments, tmp_path / "run"]
    outcome = handful("plot", *arguments, "--output", tmp_path / "a.svg")
    assert outcome.status == 2
    assert message in outcome.err
    assert not (tmp_path / "a.svg").exists()
