"""Colours, layout and data helpers used by several figures."""

from typing import Any

from matplotlib.figure import Figure

from handful.research.episodes.episode import Episode
from handful.research.episodes.sampler import EpisodeSampler
from handful.research.experiments.run import Run
from handful.utils.errors import require

BLUE = "#0072B2"
ORANGE = "#D55E00"
GREEN = "#009E73"


def create_subplots(
    title: str, rows: int, columns: int, size: tuple[float, float], **subplot_options: Any
) -> tuple[Figure, Any]:
    """Create a figure that needs no display, and return it with its axes."""
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns, **subplot_options)


def add_caption(figure: Figure, text: str) -> None:
    figure.supxlabel(text, fontsize="small", color="0.3")


def require_method(run: Run, name: str) -> None:
    actual_name = run.recipe.method.name
    require(
        actual_name == name,
        f"This figure needs a run of {name}, but {run.directory} uses {actual_name}.",
    )


def sample_test_episodes(
    run: Run, ways: int, shots: int, queries: int, seed: int, count: int = 1
) -> Episode:
    """Sample `count` episodes from the test classes of `run`."""
    splits = run.list_split_files(["test"])
    data = splits.decode_images(splits.select_files("test"))
    return EpisodeSampler(data, ways, shots, queries, seed=seed).sample(range(count))
