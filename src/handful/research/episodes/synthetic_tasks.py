"""Synthetic tasks, which need no data directory: sinusoid regression and navigation goals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from handful.research.episodes.episode import BatchSource, Episode, Support
from handful.research.episodes.randomness import draw_uniforms
from handful.utils.errors import require


@dataclass(frozen=True)
class Sinusoids(BatchSource[Episode]):
    """Regression of y = A sin(x - phase), with A in [0.1, 5], phase in [0, pi] and x in [-5, 5].

    Args:
        shots, queries: Numbers of support and query points per task.
        oracle: Append A and the phase to the inputs.
        part: Split name. Tasks of different splits are independent, even with equal seeds.

    Example:
        >>> Sinusoids(shots=5).sample(range(25)).support.x.shape
        torch.Size([25, 5, 1])
    """

    shots: int = 10
    queries: int = 10
    seed: int = 0
    oracle: bool = False
    part: str = "train"

    def __post_init__(self) -> None:
        require(min(self.shots, self.queries) > 0, "shots and queries must be at least 1.")

    def sample(self, indices: range, /) -> Episode:
        support_x = self._draw_uniforms("supports", indices, self.shots) * 10 - 5
        query_x = self._draw_uniforms("queries", indices, self.queries) * 10 - 5
        support = Support(*self.compute_points(indices, support_x), ways=1)
        return Episode(support, *self.compute_points(indices, query_x))

    def compute_points(self, indices: range, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return inputs [E, n, 1 or 3] and targets [E, n, 1] of tasks `indices` at `x` [E, n]."""
        amplitude, phase = self._draw_uniforms("waves", indices, 2).split(1, 1)
        amplitude = 0.1 + 4.9 * amplitude
        phase = torch.pi * phase
        inputs = torch.broadcast_tensors(x, amplitude, phase) if self.oracle else [x]
        return torch.stack(inputs, 2), (amplitude * (x - phase).sin()).unsqueeze(2)

    def _draw_uniforms(self, stream_name: str, indices: range, count: int) -> Tensor:
        random_values = draw_uniforms(self.seed, f"{self.part} {stream_name}", indices, count)
        return torch.from_numpy(random_values).float()


@dataclass(frozen=True)
class GoalSampler(BatchSource[Tensor]):
    """Samples navigation goals [E, 2] uniformly from the square [-reach, reach]^2."""

    reach: float = 1.0
    seed: int = 0
    part: str = "train"

    def sample(self, indices: range, /) -> Tensor:
        random_values = draw_uniforms(self.seed, f"{self.part} goals", indices, 2)
        return torch.from_numpy(self.reach * (2 * random_values - 1)).float()
