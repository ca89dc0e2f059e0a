"""TADAM: the magnitude of the task conditioning (FiLM) at each layer."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from handful.research.experiments.run import Run
from handful.research.figures.common import (
    BLUE,
    ORANGE,
    add_caption,
    create_subplots,
    require_method,
)
from handful.utils.errors import require


def draw_figure(run: Run) -> Figure:
    require_method(run, "tadam")
    conditioner: Any = run.load().conditioner
    require(conditioner is not None, f"{run.directory} was trained without conditioning.")
    magnitudes = conditioner.multipliers.detach().abs().numpy()
    layers = np.arange(1, len(magnitudes) + 1)
    figure, axes = create_subplots("Task conditioning by layer", 1, 2, (10, 4))
    for panel, values, name, colour in zip(
        axes, magnitudes.T, ("gamma", "beta"), (BLUE, ORANGE), strict=True
    ):
        panel.bar(layers, values, color=colour)
        panel.set(xlabel="Convolutional layer", ylabel=rf"$|\{name}_0|$", xticks=layers)
        panel.set_ylim(0, 1.08 * magnitudes.max() or 1)
    add_caption(figure, "Layers 3, 6, 9 and 12 end a residual block.")
    return figure
