"""Drawing and saving a registered figure by name."""

import inspect
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from handful.registry import FIGURES
from handful.research.episodes.options import validate_options
from handful.research.experiments.run import Run
from handful.utils.errors import require
from handful.utils.storage import atomic_write

FORMATS = (".png", ".svg", ".pdf")


def plot(
    name: str,
    *runs: str | Path,
    data: str | Path | None = None,
    device: str = "auto",
    **options: Any,
) -> Figure:
    """Draw the figure `name`, one of those in `handful list figures`.

    Args:
        runs: Directories of the runs to plot, if the figure needs any.
        data: The runs' data directory, if it has moved since training.
        options: Options of the figure, listed in docs/reference/figures.md.

    Example:
        >>> figure = plot("relation-spiral", steps=1)
        >>> figure.axes[0].get_title()
        'Ground truth'
    """
    draw_figure = FIGURES[name].load()
    parameters = inspect.signature(draw_figure).parameters
    if "runs" in parameters:
        require(len(runs) >= 1, f"{name} needs at least one run.")
    else:
        expected_count = int("run" in parameters)
        require(
            len(runs) == expected_count,
            f"{name} needs {'one run' if expected_count else 'no run'}.",
        )
    options = validate_options(draw_figure, options, "")
    opened_runs = [Run.open(run).with_data_directory(data) for run in runs]
    available_arguments = {
        "runs": opened_runs,
        "run": opened_runs[0] if opened_runs else None,
        "device": device,
    }
    return draw_figure(
        **{key: value for key, value in available_arguments.items() if key in parameters}, **options
    )


def check_figure_format(path: Path) -> None:
    require(
        path.suffix.lower() in FORMATS,
        f"`output` must end in one of {', '.join(FORMATS)}, got {path.name}.",
    )


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as stream:
        figure.savefig(stream, format=path.suffix.lower()[1:], dpi=150)
