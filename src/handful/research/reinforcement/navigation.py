"""2-D navigation (Finn, Abbeel and Levine, 2017): reach a goal observed only through rewards."""

from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HORIZON = 100
MAX_SPEED = 0.1
ARRIVAL_DISTANCE = 0.01

Point = NDArray[np.float32]


def step_agents(positions: Tensor, actions: Tensor, goals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Apply `actions` [..., 2], and return the new positions, the rewards and the arrival mask."""
    positions = positions + actions.clamp(-MAX_SPEED, MAX_SPEED)
    distances = (positions - goals).norm(dim=-1)
    return positions, -distances, distances < ARRIVAL_DISTANCE


class Navigation(gymnasium.Env[Point, Point]):
    """A gymnasium environment with one agent that starts at (0, 0).

    The goal defines the task, so it persists across resets. `reset` draws a new goal from [-1, 1]^2
    if `seed` is set, or reads it from `options={"goal": (x, y)}`. Training uses the same dynamics,
    `step_agents`, on batches of agents.

    Example:
        >>> task = Navigation()
        >>> start, _ = task.reset(options={"goal": (0.1, 0.0)})
        >>> position, reward, arrived, timed_out, _ = task.step(np.float32([0.1, 0.0]))
        >>> arrived
        True
    """

    def __init__(self) -> None:
        max_coordinate = HORIZON * MAX_SPEED + 1
        self.observation_space = gymnasium.spaces.Box(
            -max_coordinate, max_coordinate, (2,), np.float32
        )
        self.action_space = gymnasium.spaces.Box(-MAX_SPEED, MAX_SPEED, (2,), np.float32)
        self.goal: Tensor | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Point, dict[str, Any]]:
        super().reset(seed=seed)
        if options and "goal" in options:
            self.goal = torch.tensor(options["goal"], dtype=torch.float32)
        elif seed is not None or self.goal is None:
            self.goal = torch.tensor(self.np_random.uniform(-1, 1, 2), dtype=torch.float32)
        self._position = torch.zeros(2)
        self._steps = 0
        return self._position.numpy().copy(), {}

    def step(self, action: Point) -> tuple[Point, float, bool, bool, dict[str, Any]]:
        if self.goal is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        velocity = torch.tensor(action, dtype=torch.float32)
        self._position, reward, arrived = step_agents(self._position, velocity, self.goal)
        self._steps += 1
        truncated = self._steps >= HORIZON
        return self._position.numpy().copy(), float(reward), bool(arrived), truncated, {}
