"""Relation Net's toy task: a match relation that no distance can express."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from handful.research.episodes.episode import BatchSource, LabelledBatch
from handful.research.episodes.learner import Trainable
from handful.research.episodes.randomness import draw_uniforms
from handful.research.figures.common import add_caption, create_subplots
from handful.research.training.loop import train
from handful.research.training.schedule import Schedule

QUERY = (0.4, -0.3)


def compute_match_labels(pairs: Tensor) -> Tensor:
    """Return whether the query and the sample of each of `pairs` [n, 4] match: [n]."""
    x, y = (pairs[:, 2:] - pairs[:, :2]).unbind(1)
    return torch.sin(2 * torch.atan2(y, x) - 3 * torch.hypot(x, y)) > 0


@dataclass(frozen=True)
class SpiralPairs(BatchSource[LabelledBatch]):
    stream_name: str
    seed: int

    def sample(self, indices: range, /) -> LabelledBatch:
        pairs = torch.from_numpy(
            4 * draw_uniforms(self.seed, self.stream_name, indices, 4) - 2
        ).float()
        return LabelledBatch(pairs, compute_match_labels(pairs))


def _build_mlp(*sizes: int) -> nn.Module:
    layers = [layer for size in pairwise(sizes) for layer in (nn.Linear(*size), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class _Matcher(Trainable[LabelledBatch]):
    """Maps pairs [n, 4] to logits [n]."""

    def loss(self, rows: LabelledBatch, /) -> dict[str, Tensor]:
        return {"main": F.mse_loss(self(rows.x).sigmoid(), rows.y.float())}


class _RelationModule(_Matcher):
    def __init__(self) -> None:
        super().__init__()
        self.network = _build_mlp(4, 64, 64, 64, 1)

    def forward(self, pairs: Tensor) -> Tensor:
        return self.network(pairs)[:, 0]


class _Mahalanobis(_Matcher):
    def __init__(self, embedding: nn.Module, size: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.projection = nn.Linear(size, size, bias=False)
        self.threshold = nn.Parameter(torch.ones(()))

    def forward(self, pairs: Tensor) -> Tensor:
        difference = self.embedding(pairs[:, :2]) - self.embedding(pairs[:, 2:])
        return self.threshold - self.projection(difference).square().sum(1)


def run_experiment(steps: int, seed: int) -> dict[str, tuple[nn.Module, float]]:
    """Train all models on the same pairs, and return each with its test accuracy, by name."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        models = {
            "Relation module": _RelationModule(),
            "Mahalanobis metric": _Mahalanobis(nn.Identity(), 2),
            "Embedding and Mahalanobis": _Mahalanobis(_build_mlp(2, 64, 64, 64), 64),
        }
    schedule = Schedule(
        steps=steps,
        tasks=512,
        learning_rate=3e-3,
        decay_at=(0.6, 0.8),
        decay=0.3,
        precision="float32",
    )
    test_pairs = SpiralPairs("test", seed).sample(range(20_000))
    results: dict[str, tuple[nn.Module, float]] = {}
    for name, model in models.items():
        train(model, SpiralPairs("train", seed), schedule, device="cpu", description=name)
        results[name] = model, float(((model(test_pairs.x) > 0) == test_pairs.y).float().mean())
    return results


def draw_figure(*, steps: PositiveInt = 4000, seed: NonNegativeInt = 0) -> Figure:
    axis = torch.linspace(-2, 2, 250)
    samples = torch.cartesian_prod(axis, axis)
    pairs = torch.cat([torch.tensor(QUERY).expand_as(samples), samples], 1)
    maps = {"Ground truth": compute_match_labels(pairs).float()}
    for name, (model, accuracy) in run_experiment(steps, seed).items():
        maps[f"{name}\n{accuracy:.1%} accuracy"] = model(pairs).sigmoid().detach()
    figure, axes = create_subplots("Which samples match the query (the cross)?", 1, 4, (12, 4))
    for panel, (title, scores) in zip(axes, maps.items(), strict=True):
        grid = scores.view(len(axis), -1).T.numpy()
        image = panel.imshow(grid, origin="lower", extent=(-2, 2, -2, 2), vmin=0, vmax=1)
        panel.plot(*QUERY, "X", color="red", markeredgecolor="white", markersize=10)
        panel.set(title=title, xticks=(-2, 0, 2), yticks=(-2, 0, 2))
    figure.colorbar(image, ax=axes, label="Match score", shrink=0.7)
    add_caption(
        figure, "Accuracies are on 20,000 test pairs with random queries; the chance level is 50%."
    )
    return figure
