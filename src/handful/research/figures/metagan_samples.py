"""MetaGAN: generated samples next to the support images of their tasks."""

from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor
from torchvision.utils import make_grid

from handful.research.episodes.ops import find_nearest_rows, take_rows
from handful.research.experiments.run import Run
from handful.research.figures.common import (
    BLUE,
    GREEN,
    ORANGE,
    add_caption,
    create_subplots,
    require_method,
    sample_test_episodes,
)
from handful.utils.errors import require

_COLOURS = (BLUE, ORANGE, GREEN, "#CC79A7", "#E69F00")  # One per support image of a task.


def find_nearest_task_supports(fakes: Tensor, supports: Tensor) -> Tensor:
    """Return the index [E, n] of the support image nearest to each fake, in pixel space.

    The index is the support count if the nearest support image belongs to another task.
    """
    task_count, support_count = supports.shape[:2]
    fakes, supports = (x.flatten(0, 1).flatten(1)[None] for x in (fakes, supports))
    nearest = find_nearest_rows(fakes, supports, 1).view(task_count, -1)
    return (nearest % support_count).where(
        nearest // support_count == torch.arange(task_count)[:, None], support_count
    )


def compute_same_task_fraction(fakes: Tensor, supports: Tensor) -> float:
    """Return the fraction of `fakes` whose nearest support is in the same task (chance: 1 / E)."""
    return float((find_nearest_task_supports(fakes, supports) < supports.shape[1]).float().mean())


@torch.no_grad()
def draw_figure(run: Run, *, tasks: int = 6, samples: int = 10, seed: int = 0) -> Figure:
    require_method(run, "metagan")
    require(
        min(tasks, samples) > 0, f"tasks and samples must be positive, got {tasks} and {samples}."
    )
    ways = len(_COLOURS)
    supports = sample_test_episodes(run, ways, 1, 1, seed, tasks).support.x
    preprocessing = run.preprocessing
    fakes = run.load().generate_fakes(supports, samples)
    nearest, order = find_nearest_task_supports(fakes, supports).sort(stable=True)
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    size = (0.7 * (ways + samples), 0.7 * tasks + 1.3)
    figure, axes = create_subplots(
        "One task of test classes in each row", 1, 2, size, width_ratios=[ways, samples]
    )
    for panel, images, colour_indices, title in (
        (axes[0], supports, torch.arange(ways).expand(tasks, -1), "Supports"),
        (axes[1], take_rows(fakes, order), nearest, "Fakes"),
    ):
        pixels = (images.flatten(0, 1) * std + mean).clamp(0, 1)
        panel.imshow(
            make_grid(pixels, images.shape[1], padding=1, pad_value=0.7).permute(1, 2, 0).numpy()
        )
        _draw_frames(panel, colour_indices, *images.shape[3:])
        panel.set_title(title)
        panel.set_axis_off()
    add_caption(
        figure,
        "Each fake is framed in the colour of its nearest support, unless that is in another "
        f"row.\n{compute_same_task_fraction(fakes, supports):.0%} are nearest to a support "
        f"of the same task; the chance level is {1 / tasks:.0%}.",
    )
    return figure


def _draw_frames(panel: Any, colours: Tensor, height: int, width: int) -> None:
    """Frame each grid image whose entry in `colours` [rows, columns] is a valid colour index."""
    for row, column in (colours < len(_COLOURS)).nonzero().tolist():
        corner = (column * (width + 1) + 1, row * (height + 1) + 1)
        colour = colours[row, column]
        panel.add_patch(
            Rectangle(corner, width - 1, height - 1, fill=False, ec=_COLOURS[int(colour)], lw=2)
        )
