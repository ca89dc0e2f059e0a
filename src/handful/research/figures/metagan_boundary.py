"""MetaGAN: training against near-real fakes tightens the decision regions around the data."""

from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from handful.research.episodes.episode import BatchSource, Episode, Support
from handful.research.episodes.randomness import draw_uniforms
from handful.research.evaluation.evaluate import evaluate
from handful.research.figures.common import BLUE, ORANGE, add_caption, create_subplots
from handful.research.methods.maml import Maml
from handful.research.methods.metagan import MetaGan
from handful.research.networks.mlp import Mlp
from handful.research.training.loop import train
from handful.research.training.schedule import Schedule

_SHOTS = 5
_QUERIES = 20
_WIDTH = 64
_AXIS_LIMIT = 3.0


@dataclass(frozen=True)
class _Arcs(BatchSource[Episode]):
    """Two classes on opposite quadrants of a noisy ring, rotated by a random angle per task."""

    seed: int

    def sample(self, indices: range, /) -> Episode:
        count = 2 * (_SHOTS + _QUERIES)
        random_values = torch.from_numpy(
            draw_uniforms(self.seed, "arcs", indices, 2 * count + 1)
        ).float()
        rotation, arc_positions, radial_offsets = random_values.split([1, count, count], 1)
        labels = (torch.arange(count) % 2).expand(len(indices), -1)
        angles = torch.pi * (2 * rotation + labels + arc_positions / 2)
        points = torch.view_as_real(torch.polar(1.3 + 0.4 * radial_offsets, angles))
        (x, queries), (y, targets) = (
            tensor.tensor_split([2 * _SHOTS], 1) for tensor in (points, labels)
        )
        return Episode(Support(x, y, 2), queries, targets)


def draw_figure(device: str, *, steps: int = 1500, seed: int = 0) -> Figure:
    figure, axes = create_subplots("Decision regions after adapting to one task", 1, 2, (10, 5.8))
    schedule = Schedule(
        steps=steps, tasks=8, momentum=0.5, beta2=0.9, anneal=True, precision="float32"
    )
    test_source = _Arcs(seed + 1)
    for panel, with_fakes in zip(axes, (False, True), strict=True):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            model: Any = Maml(Mlp(2, width=_WIDTH), (_WIDTH,), 2, rate=0.2, steps=2, test_steps=2)
            model = MetaGan(model, (2,), noise=8, width=_WIDTH) if with_fakes else model
            train(model, _Arcs(seed), schedule, device=device)
        accuracy = evaluate(model, test_source, 200, device).accuracy
        _draw_task(panel, model.cpu(), test_source.sample(range(1)))
        name = "MetaGAN around MAML" if with_fakes else "MAML"
        panel.set(title=f"{name}: {accuracy:.1%} on 200 new tasks", aspect="equal")
        panel.set(xlim=(-_AXIS_LIMIT, _AXIS_LIMIT), ylim=(-_AXIS_LIMIT, _AXIS_LIMIT))
    axes[1].legend(loc="upper right")
    add_caption(
        figure, "White marks the extra class for fakes. Accuracy is over the two real classes."
    )
    return figure


@torch.no_grad()
def _draw_task(panel: Any, model: Any, episode: Episode) -> None:
    support = episode.support
    coordinates = torch.linspace(-_AXIS_LIMIT, _AXIS_LIMIT, 250)
    logits = model.predict(
        model.adapt(support), torch.cartesian_prod(coordinates, coordinates)[None]
    )[0]
    regions = logits.argmax(1)
    if isinstance(model, MetaGan):
        regions[logits.logsumexp(1) < 0] = 2
        panel.scatter(
            *model.generate_fakes(support.x, 100)[0].T, c="0.35", marker="x", s=14, label="Fakes"
        )
    colormap = ListedColormap([(BLUE, 0.25), (ORANGE, 0.25), "white"])
    panel.pcolormesh(
        coordinates.numpy(),
        coordinates.numpy(),
        regions.view(250, 250).T.numpy(),
        cmap=colormap,
        vmin=0,
        vmax=2,
        zorder=0,
        rasterized=True,
    )
    for x, y, size, name in (
        (episode.queries, episode.targets, 10, "Queries"),
        (support.x, support.y, 70, "Supports"),
    ):
        colours = [(BLUE, ORANGE)[label] for label in y[0]]
        panel.scatter(*x[0].T, c=colours, s=size, edgecolors="black", linewidths=0.5, label=name)
