"""Training loss and validation scores against steps."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from handful.research.experiments.run import Run
from handful.research.figures.common import BLUE, GREEN, ORANGE, add_caption, create_subplots


def draw_figure(runs: list[Run]) -> Figure:
    figure, (loss_axes, score_axes) = create_subplots("Learning curves", 1, 2, (10, 4))
    if len(runs) <= 3:
        loss_axes.set_prop_cycle(color=[BLUE, ORANGE, GREEN])
    metric_labels = set()
    chance_levels = set()
    for run in runs:
        records = [record for record in run.read_records() if "phase" not in record]
        steps = [record["step"] for record in records]
        [line] = loss_axes.plot(
            steps, [record["loss"]["main"] for record in records], ".-", markersize=3
        )
        validation_records = [record for record in records if "validation" in record]
        measure = (
            next(iter(validation_records[0]["validation"])) if validation_records else "accuracy"
        )
        scale = 100 if measure == "accuracy" else 1
        metric_labels.add("accuracy, %" if measure == "accuracy" else measure.replace("_", " "))
        if validation_records and measure == "accuracy" and run.recipe.traits.fixed_ways:
            chance_levels.add(100 / run.recipe.train.ways)
        score_axes.errorbar(
            [record["step"] for record in validation_records],
            [scale * record["validation"][measure] for record in validation_records],
            [scale * record["validation"]["ci95"] for record in validation_records],
            marker=".",
            color=line.get_color(),
        )
        line.set_label(f"{run.directory.name} ({run.recipe.method.name})".replace("$", r"\$"))
    all_losses = [loss for line in loss_axes.lines for loss in line.get_ydata()]
    use_log_scale = bool(all_losses) and 0 < 10 * min(all_losses) < max(all_losses)
    loss_axes.set(ylabel="Training loss", yscale="log" if use_log_scale else "linear")
    score_axes.set(ylabel=f"Validation {'; '.join(sorted(metric_labels))}")
    for chance_level in chance_levels:
        score_axes.axhline(chance_level, color="0.5", linestyle=":")
    for panel in (loss_axes, score_axes):
        panel.set(xlabel="Step", xlim=(0, None))
        panel.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.grid(color="0.92")
    loss_axes.legend(frameon=False)
    text = "Error bars: 95% confidence intervals over episodes."
    if chance_levels:
        text += " Dotted line: chance level."
    add_caption(figure, text)
    return figure
