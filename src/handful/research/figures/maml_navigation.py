"""MAML: return against policy-gradient steps, and the trajectories towards one goal."""

from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

from handful.research.episodes.devices import fork_random_state, seed_torch
from handful.research.evaluation.scores import MeanEstimate
from handful.research.experiments.batch_sources import EpisodeProtocol
from handful.research.experiments.generated_tasks import build_task_source, compute_returns_by_step
from handful.research.experiments.run import Run
from handful.research.figures.common import BLUE, ORANGE, add_caption, create_subplots
from handful.research.figures.variants import train_joint_baseline, tune_inner_rate
from handful.research.reinforcement.policy_maml import PolicyMaml
from handful.utils.errors import require

_STEPS = 3
_LEARNING_RATES = (0.05, 0.1, 0.25, 0.5, 1.0)
_PLOTTED_TRAJECTORY_COUNT = 3


def draw_figure(
    run: Run, device: str, *, episodes: int = 200, steps: int | None = None, seed: int = 0
) -> Figure:
    require(
        run.recipe.is_navigation,
        f"This figure needs a run of maml-navigation, which {run.directory} is not.",
    )
    train = run.recipe.train
    protocol = EpisodeProtocol(
        shots=train.shots, queries=train.queries, episodes=episodes, seed=seed
    )
    goals = build_task_source(run.recipe, protocol, "test")
    pretrained = train_joint_baseline(run, "pretrained", steps, device)
    rate = tune_inner_rate(pretrained, _LEARNING_RATES, protocol, 1, device)
    figure, (return_axes, *trajectory_axes) = create_subplots(
        "2-D navigation to a hidden goal", 1, 3, (13, 4.6)
    )
    policies = [
        ("MAML", run.load(test_steps=_STEPS), BLUE),
        ("Pretrained", pretrained.load(test_steps=_STEPS, rate=rate), ORANGE),
    ]
    for panel, (name, model, colour) in zip(trajectory_axes, policies, strict=True):
        _draw_trajectories(panel, model, goals.sample(range(1)), seed)
        panel.set(title=name, aspect="equal")
        returns = compute_returns_by_step(model, goals, protocol, device).double().numpy()
        means, intervals = zip(*map(MeanEstimate.from_samples, returns.T), strict=True)
        label = f"{name}: {means[1]:.1f} ± {intervals[1]:.1f} after 1 step"
        return_axes.errorbar(
            range(_STEPS + 1), means, intervals, marker="o", color=colour, label=label
        )
    trajectory_axes[1].sharex(trajectory_axes[0])
    trajectory_axes[1].sharey(trajectory_axes[0])
    return_axes.set(
        title="All test goals", xlabel="Gradient steps", ylabel="Return", xticks=range(_STEPS + 1)
    )
    return_axes.legend(frameon=False)
    add_caption(
        figure,
        f"95% confidence intervals over {episodes} goals. The pretrained policy's learning rate, "
        f"{rate:g}, is tuned for one step on validation goals.",
    )
    return figure


@torch.no_grad()
def _draw_trajectories(panel: Any, model: PolicyMaml, goal: torch.Tensor, seed: int) -> None:
    with fork_random_state(goal.device):
        seed_torch(seed, goal.device)
        rollouts = list(model.iter_adaptation_rollouts(goal, _STEPS, model.shots, model.queries))
    for step, trajectories in enumerate(rollouts):
        x, y = trajectories.positions[0, :_PLOTTED_TRAJECTORY_COUNT].permute(2, 1, 0)
        lines = panel.plot(x, y, color=colormaps["viridis_r"](0.15 + 0.28 * step), linewidth=0.9)
        lines[0].set_label(f"Step {step}")
    panel.plot(0, 0, "ko", label="Start")
    panel.plot(*goal[0], "r*", markersize=15, label="Goal")
    axis_limit = 1.3 * model.settings.reach
    panel.set(xlim=(-axis_limit, axis_limit), ylim=(-axis_limit, axis_limit))
    panel.legend(frameon=False, ncols=2, fontsize="small")
