"""MAML for reinforcement learning (Finn, Abbeel and Levine, ICML 2017; arXiv:1703.03400).

The inner step is REINFORCE on trajectories of the initial policy. The outer loss uses new
trajectories of the adapted policy. The TRPO update is passed to the training loop as a loss whose
gradient is the difference from the new weights, so the recipe's optimiser is SGD at rate 1.

Departure from the paper: TRPO's Hessian-vector products are exact and use a fifth of the tasks,
whereas the paper uses finite differences.

Shapes: E tasks, K trajectories, T steps.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.distributions import Normal, kl_divergence

from handful.research.episodes.learner import Trainable
from handful.research.episodes.modes import disable_autocast
from handful.research.episodes.options import Settings
from handful.research.networks.inner_loop import (
    TaskWeights,
    compute_interpolation_loss,
    expand_to_tasks,
    flatten_weights,
    get_trainable_weights,
    take_gradient_step,
    unflatten_weights,
)
from handful.research.reinforcement.rollouts import (
    GaussianPolicy,
    Trajectories,
    sample_trajectories,
)
from handful.research.reinforcement.trust_region import compute_trust_region_step


class PolicySettings(Settings):
    """The `policy` section of a recipe. docs/reference/recipes.md describes each key."""

    reach: PositiveFloat = 1.0
    discount: Annotated[float, Field(gt=0, le=1)] = 0.99
    trust_region: NonNegativeFloat = 0.01


class PolicyMaml(Trainable[Tensor]):
    """Meta-trains `policy` on batches of goals [E, 2].

    Args:
        rate: Learning rate of the first inner step. As in the paper, later steps use half of it.
        steps, test_steps: Numbers of inner steps in training and in evaluation.
        shots, queries: Numbers of trajectories per inner step and for the outer loss.
    """

    replayable = False  # The line search synchronises with the host.

    def __init__(
        self,
        policy: GaussianPolicy,
        settings: PolicySettings,
        *,
        rate: float = 0.5,
        steps: int = 1,
        test_steps: int = 3,
        shots: int = 20,
        queries: int = 20,
        second_order: bool = True,
    ) -> None:
        super().__init__()
        self.policy = policy
        self.settings = settings
        self.second_order = second_order
        self.rate = rate
        self.steps = steps
        self.test_steps = test_steps
        self.shots = shots
        self.queries = queries

    def iter_adaptation_rollouts(
        self, goals: Tensor, steps: int, shots: int, queries: int
    ) -> Iterator[Trajectories]:
        """Yield trajectories after 0 to `steps` inner steps; each step uses the previous batch."""
        weights = expand_to_tasks(get_trainable_weights(self.policy), len(goals))
        for step in range(steps):
            trajectories = sample_trajectories(
                self.policy, weights, goals, shots, self.settings.discount
            )
            yield trajectories
            with torch.no_grad():
                weights = self._apply_reinforce_step(weights, trajectories, step)
        yield sample_trajectories(self.policy, weights, goals, queries, self.settings.discount)

    def loss(self, goals: Tensor, /) -> dict[str, Tensor]:
        with disable_autocast(goals):
            *inner_trajectories, outer_trajectories = self.iter_adaptation_rollouts(
                goals, self.steps, self.shots, self.queries
            )
            initial_weights = get_trainable_weights(self.policy)
            if not self.settings.trust_region:
                weights = self.adapt_weights(initial_weights, inner_trajectories, len(goals))
                return {"main": self._compute_surrogate_loss(outer_trajectories, weights).mean()}
            return {
                "main": compute_interpolation_loss(
                    initial_weights,
                    self._compute_trpo_update(
                        initial_weights, inner_trajectories, outer_trajectories
                    ),
                )
            }

    def adapt_weights(
        self,
        initial_weights: Mapping[str, Tensor],
        inner_trajectories: list[Trajectories],
        task_count: int,
    ) -> TaskWeights:
        """Repeat the inner steps on stored trajectories, differentiably in `initial_weights`."""
        weights = expand_to_tasks(initial_weights, task_count)
        for step, trajectories in enumerate(inner_trajectories):
            weights = self._apply_reinforce_step(weights, trajectories, step)
        return weights

    def _apply_reinforce_step(
        self, weights: TaskWeights, trajectories: Trajectories, step: int
    ) -> TaskWeights:
        rate = self.rate / 2 if step else self.rate
        return take_gradient_step(
            partial(self._compute_surrogate_loss, trajectories), weights, rate, self.second_order
        )

    def _compute_surrogate_loss(self, trajectories: Trajectories, weights: TaskWeights) -> Tensor:
        log_probabilities = self.policy.compute_action_distribution(
            weights, trajectories.positions
        ).log_prob(trajectories.actions)
        return -trajectories.average_over_steps(log_probabilities.sum(3) * trajectories.advantages)

    def _compute_trpo_update(
        self,
        initial_weights: dict[str, Tensor],
        inner_trajectories: list[Trajectories],
        outer_trajectories: Trajectories,
    ) -> dict[str, Tensor]:
        with torch.no_grad():
            task_count = len(outer_trajectories.actions)
            old_distribution = self.policy.compute_action_distribution(
                self.adapt_weights(initial_weights, inner_trajectories, task_count),
                outer_trajectories.positions,
            )

        def compute_loss_and_kl(
            flat_weights: Tensor, task_fraction: float
        ) -> tuple[Tensor, Tensor]:
            sample_size = math.ceil(task_fraction * task_count)
            trajectories = outer_trajectories.select_first_tasks(sample_size)
            reference = Normal(
                old_distribution.loc[:sample_size], old_distribution.scale[:sample_size]
            )
            weights = self.adapt_weights(
                unflatten_weights(flat_weights, initial_weights),
                [rollout.select_first_tasks(sample_size) for rollout in inner_trajectories],
                sample_size,
            )
            new_distribution = self.policy.compute_action_distribution(
                weights, trajectories.positions
            )
            ratios = (
                (
                    new_distribution.log_prob(trajectories.actions)
                    - reference.log_prob(trajectories.actions)
                )
                .sum(3)
                .exp()
            )
            divergences = kl_divergence(reference, new_distribution).sum(3)
            return -trajectories.average_over_steps(
                ratios * trajectories.advantages
            ).mean(), trajectories.average_over_steps(divergences).mean()

        new_weights = compute_trust_region_step(
            compute_loss_and_kl, flatten_weights(initial_weights), self.settings.trust_region
        )
        return unflatten_weights(new_weights, initial_weights)
