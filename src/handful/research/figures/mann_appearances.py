"""MANN: accuracy at a class's first, second and later appearances in a sequence."""

from matplotlib import colormaps
from matplotlib.figure import Figure

from handful.research.episodes.sampler import EpisodeSampler
from handful.research.evaluation.evaluate import evaluate
from handful.research.experiments.run import Run
from handful.research.figures.common import BLUE, add_caption, create_subplots, require_method
from handful.research.methods.mann import APPEARANCES


def draw_figure(run: Run, device: str, *, episodes: int = 500, seed: int = 0) -> Figure:
    require_method(run, "mann")
    splits = run.list_split_files(["test"])
    ways = run.recipe.train.ways
    data = splits.decode_images(splits.select_files("test"))
    sampler = EpisodeSampler(data, ways, 1, APPEARANCES[-1], seed=seed)
    metrics = evaluate(run.load(), sampler, episodes, device).metrics
    figure, (curve_axes, bar_axes) = create_subplots(
        "Accuracy by a class's appearance", 1, 2, (11, 4.2)
    )
    log = list(run.read_records())
    for index, appearance in enumerate(APPEARANCES):
        key = f"appearance_{appearance}"
        records = [record for record in log if key in record.get("validation", {})]
        accuracies = [100 * record["validation"][key] for record in records]
        colour = colormaps["viridis"](index / len(APPEARANCES))
        curve_axes.plot(
            [record["step"] for record in records],
            accuracies,
            ".-",
            color=colour,
            label=str(appearance),
        )
    heights = [100 * metrics[f"appearance_{appearance}"] for appearance in APPEARANCES]
    bar_axes.bar_label(bar_axes.bar(list(map(str, APPEARANCES)), heights, color=BLUE), fmt="%.1f")
    curve_axes.set(title="Validation classes", xlabel="Training step")
    curve_axes.xaxis.set_major_formatter("{x:,.0f}")
    curve_axes.legend(title="Appearance", frameon=False, ncols=2)
    bar_axes.set(title=f"Test classes, {episodes} sequences", xlabel="Appearance")
    for panel in (curve_axes, bar_axes):
        panel.axhline(100 / ways, color="0.5", linestyle=":")
        panel.set(ylabel="Accuracy, %", ylim=(0, 105))
    add_caption(
        figure,
        "Dotted line: chance level. A first appearance can exceed it by guessing an unused label.",
    )
    return figure
