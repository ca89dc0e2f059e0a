"""MAML: fits to one sine wave, and the error against gradient steps."""

from typing import Any

import torch
from matplotlib.figure import Figure

from handful.research.episodes.synthetic_tasks import Sinusoids
from handful.research.experiments.batch_sources import EpisodeProtocol
from handful.research.experiments.generated_tasks import score_generated_tasks
from handful.research.experiments.run import Run
from handful.research.figures.common import BLUE, GREEN, ORANGE, add_caption, create_subplots
from handful.research.figures.variants import train_joint_baseline, tune_inner_rate
from handful.utils.errors import require

_STEPS = 10
_LEARNING_RATES = (0.001, 0.003, 0.005, 0.01, 0.02)


def draw_figure(
    run: Run, device: str, *, shots: int = 5, steps: int | None = None, seed: int = 0
) -> Figure:
    recipe = run.recipe
    require(
        recipe.data.name == "sinusoid"
        and recipe.method.name in ("maml", "fomaml")
        and not recipe.data.oracle,
        f"This figure needs a run of maml-sinusoid, which {run.directory} is not.",
    )
    protocol = EpisodeProtocol(shots=shots, queries=100, episodes=600, seed=seed)
    pretrained = train_joint_baseline(run, "pretrained", steps, device)
    oracle = train_joint_baseline(run, "oracle", steps, device, oracle=True)
    rate = tune_inner_rate(pretrained, _LEARNING_RATES, protocol, _STEPS, device)
    figure, (*fit_axes, error_axes) = create_subplots(
        f"Sinusoid regression from {shots} points", 1, 3, (13, 4.4)
    )
    models: list[tuple[str, Run, dict[str, Any], str]] = [
        ("MAML", run, {}, BLUE),
        ("Pretrained", pretrained, {"rate": rate}, ORANGE),
    ]
    for panel, (name, model_run, options, colour) in zip(fit_axes, models, strict=True):
        _draw_fits(panel, model_run, options, Sinusoids(shots, 1, seed, part="test"), colour)
        panel.set(title=name, xlabel="x", ylim=(-6, 6))
        scores = [
            score_generated_tasks(
                recipe, model_run.load(test_steps=step_count, **options), protocol, "test", device
            )
            for step_count in range(_STEPS + 1)
        ]
        means = [result.mean for result in scores]
        intervals = [result.ci95 for result in scores]
        label = f"{name}: {means[-1]:.2f} after {_STEPS} steps"
        error_axes.errorbar(range(_STEPS + 1), means, intervals, color=colour, label=label)
    oracle_error = score_generated_tasks(
        oracle.recipe, oracle.load(), protocol, "test", device
    ).mean
    error_axes.axhline(
        oracle_error, color=GREEN, linestyle="--", label=f"Oracle: {oracle_error:.3f}"
    )
    error_axes.set(title="All test tasks", xlabel="Gradient steps", ylabel="Mean squared error")
    error_axes.legend(frameon=False)
    add_caption(
        figure,
        f"95% confidence intervals over {protocol.episodes} tasks. The pretrained network's "
        f"learning rate, {rate:g}, is tuned on validation tasks. "
        "The oracle receives the amplitude and phase as inputs.",
    )
    return figure


@torch.no_grad()
def _draw_fits(
    panel: Any, run: Run, options: dict[str, Any], tasks: Sinusoids, colour: str
) -> None:
    support = tasks.sample(range(1)).support
    x, y = tasks.compute_points(range(1), torch.linspace(-5, 5, 200)[None])
    panel.plot(x.flatten(), y.flatten(), color="0.2", label="Ground truth")
    for step_count, style in ((0, ":"), (1, "--"), (_STEPS, "-")):
        learner = run.load(test_steps=step_count, **options)
        fitted = learner.predict(learner.adapt(support), x).flatten()
        panel.plot(x.flatten(), fitted, style, color=colour, label=f"Step {step_count}")
    panel.plot(support.x.flatten(), support.y.flatten(), "k^", label="Examples")
    panel.legend(frameon=False, ncols=3, fontsize="small")
