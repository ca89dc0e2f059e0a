"""Batched rollouts of a Gaussian policy on all tasks, and advantage estimation.

Shapes: E tasks, K trajectories, T steps.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from handful.research.networks.inner_loop import TaskWeights, run_tasks
from handful.research.reinforcement.navigation import HORIZON, step_agents


class GaussianPolicy(nn.Module):
    """Maps positions [n, 2] to the means and log standard deviations of actions [n, 4]."""

    def __init__(self, backbone: nn.Module, features: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.mean = nn.Linear(features, 2)
        self.log_deviation = nn.Parameter(torch.zeros(2))

    def forward(self, positions: Tensor) -> Tensor:
        mean = self.mean(self.backbone(positions))
        return torch.cat([mean, self.log_deviation.expand_as(mean)], 1)

    def compute_action_distribution(self, weights: TaskWeights, positions: Tensor) -> Normal:
        """Compute the action distribution at `positions` [E, ..., 2] under per-task `weights`."""
        outputs = run_tasks(self, weights, positions.flatten(1, -2))[0]
        mean, log_deviation = outputs.unflatten(1, positions.shape[1:-1]).chunk(2, -1)
        return Normal(mean, log_deviation.exp(), validate_args=False)


class Trajectories(NamedTuple):
    positions: Tensor  # [E, K, T, 2], before each action
    actions: Tensor  # [E, K, T, 2]
    rewards: Tensor  # [E, K, T]; 0 after arrival
    running: Tensor  # [E, K, T]; 1 until arrival
    advantages: Tensor  # [E, K, T]

    def select_first_tasks(self, task_count: int) -> "Trajectories":
        return Trajectories(*(tensor[:task_count] for tensor in self))

    def average_over_steps(self, values: Tensor) -> Tensor:
        """Average `values` [E, K, T] over the steps before arrival: [E]."""
        return (values * self.running).sum((1, 2)) / self.running.sum((1, 2))

    @property
    def returns(self) -> Tensor:
        """The undiscounted return, averaged over each task's trajectories [E]."""
        return self.rewards.sum(2).mean(1)


@torch.no_grad()
def sample_trajectories(
    policy: GaussianPolicy, weights: TaskWeights, goals: Tensor, count: int, discount: float
) -> Trajectories:
    """Sample `count` trajectories per goal, and estimate their advantages."""
    positions = goals.new_zeros(len(goals), count, 2)
    running = goals.new_ones(len(goals), count)
    steps = []
    for _ in range(HORIZON):
        distribution = policy.compute_action_distribution(weights, positions)
        actions = distribution.loc + distribution.scale * torch.randn_like(positions)
        next_positions, rewards, arrived = step_agents(positions, actions, goals.unsqueeze(1))
        steps.append((positions, actions, rewards * running, running))
        running = running * ~arrived
        positions = torch.where(running.bool().unsqueeze(2), next_positions, positions)
    positions, actions, rewards, running = (
        torch.stack(tensors, 2) for tensors in zip(*steps, strict=True)
    )
    trajectories = Trajectories(positions, actions, rewards, running, rewards)
    return trajectories._replace(advantages=estimate_advantages(trajectories, discount))


def estimate_advantages(trajectories: Trajectories, discount: float) -> Tensor:
    """Compute advantages [E, K, T], standardised per task.

    They are the discounted returns minus a linear baseline (Duan et al., 2016).
    """
    times = torch.arange(trajectories.rewards.shape[2], device=trajectories.rewards.device)
    returns = trajectories.rewards @ (discount ** (times[:, None] - times)).tril().to(
        trajectories.rewards
    )
    powers = (times[:, None] / HORIZON) ** torch.arange(4, device=times.device)
    features = [
        trajectories.positions,
        trajectories.positions.square(),
        powers.expand(*returns.shape, 4),
    ]
    x = (torch.cat(features, 3) * trajectories.running.unsqueeze(3)).flatten(1, 2).double()
    gram_matrix = x.mT @ x + 1e-5 * torch.eye(x.shape[2], device=x.device)
    baseline = x @ torch.linalg.solve(gram_matrix, x.mT @ returns.flatten(1).double().unsqueeze(2))
    advantages = returns - baseline.view_as(returns).to(returns)
    advantages = advantages - trajectories.average_over_steps(advantages)[:, None, None]
    return advantages / (
        trajectories.average_over_steps(advantages.square()).sqrt()[:, None, None] + 1e-8
    )
