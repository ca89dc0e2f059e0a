"""TADAM: validation accuracy against the metric scale.

Rescaling a trained model does not change its predictions, so each point is a separate run.
"""

from matplotlib.figure import Figure

from handful.research.evaluation.evaluate import evaluate
from handful.research.evaluation.scores import EvaluationScores
from handful.research.experiments.batch_sources import build_validation_sampler
from handful.research.experiments.run import Run
from handful.research.figures.common import BLUE, add_caption, create_subplots, require_method
from handful.research.figures.variants import train_variant


def draw_figure(
    runs: list[Run],
    device: str,
    *,
    scales: tuple[float, ...] = (0.5, 1, 5, 7.5, 10, 20),
    steps: int | None = None,
) -> Figure:
    """Plot one point per run or, for a single run, retrain its recipe at each of `scales`."""
    for run in runs:
        require_method(run, "tadam")
    if len(runs) == 1:
        runs = [_retrain_with_scale(runs[0], scale, steps, device) for scale in scales]
    points = sorted((_evaluate_run(run, device) for run in runs), key=lambda point: point[0])
    figure, panel = create_subplots("Accuracy against metric scale", 1, 1, (6.5, 4.4))
    run_scales = [scale for scale, _ in points]
    accuracies = [100 * scores.accuracy for _, scores in points]
    intervals = [100 * scores.ci95 for _, scores in points]
    panel.errorbar(run_scales, accuracies, intervals, marker="o", capsize=3, color=BLUE)
    panel.set(xscale="log", xlabel=r"Scale $\alpha$", ylabel="Validation accuracy, %")
    panel.set_xticks(run_scales, [f"{scale:.3g}" for scale in run_scales])
    panel.minorticks_off()
    step_counts = " or ".join(
        f"{count:,}" for count in sorted({run.recipe.train.steps for run in runs})
    )
    add_caption(
        figure, f"One run of {step_counts} steps per point; 95% CIs over the same episodes."
    )
    return figure


def _retrain_with_scale(run: Run, scale: float, steps: int | None, device: str) -> Run:
    steps = steps or run.recipe.train.steps
    changes = {"method.scale": scale, "method.learn_scale": False, "train.steps": steps}
    name = f"scales/{scale:g}-{steps}-steps"
    return train_variant(run, name, changes | {"train.validate_every": 0}, device)


def _evaluate_run(run: Run, device: str) -> tuple[float, EvaluationScores]:
    splits = run.list_split_files(["val"])
    learner = run.load()
    source = build_validation_sampler(run.recipe, splits.decode_images(splits.select_files("val")))
    scale = learner.get_parameter("log_scale").exp().item()
    return scale, evaluate(learner, source, run.recipe.validation.episodes, device)
