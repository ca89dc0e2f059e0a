"""One training step: gradients, clipping, parameter updates and rollback on divergence."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from handful.research.episodes.devices import has_fast_bfloat16, move_to_device
from handful.research.episodes.learner import Trainable
from handful.research.training.optimiser import GroupOptimiser
from handful.research.training.parameter_selection import (
    resolve_rate_factors,
    select_decayed_parameters,
    select_frozen_modules,
)
from handful.research.training.replay import GraphReplayer, Losses, can_replay
from handful.research.training.schedule import Schedule
from handful.research.training.workers import Workers
from handful.utils.errors import TrainingDiverged, require

# Normalisation, sigmoids and clipping can keep the loss finite while the weights explode, so a
# step that multiplies the parameter norm by this factor also counts as divergence.
MAX_NORM_GROWTH = 3
# The growth limit applies to at least this norm, so that parameters can start near zero.
_MIN_REFERENCE_NORM = 5.0


class StepExecutor:
    """Runs the training steps of a model that is in training mode and on `workers.device`."""

    def __init__(self, trainable: Trainable[Any], schedule: Schedule, workers: Workers) -> None:
        self.trainable = trainable
        self.schedule = schedule
        self.workers = workers
        self.groups = trainable.groups()
        require(all(self.groups.values()), "There is nothing to train: no parameter is trainable.")
        self.parameters = list(dict.fromkeys(chain(*self.groups.values())))  # Groups may overlap.
        rate_factors = resolve_rate_factors(trainable, schedule)
        decayed_parameters = select_decayed_parameters(trainable, schedule)
        self.optimisers = {
            name: GroupOptimiser(group, schedule, rate_factors, decayed_parameters)
            for name, group in self.groups.items()
        }
        self.parameters_by_child = [list(child.parameters()) for child in trainable.children()]
        self.state_tensors = list(trainable.state_dict().values())
        # The state before the current step, and the state before the previous step.
        self.snapshots = [[tensor.clone() for tensor in self.state_tensors] for _ in range(2)]
        self.parameter_norm = float(self._compute_parameter_norm())
        self.frozen_modules = select_frozen_modules(trainable, schedule)
        for module in self.frozen_modules:
            module.eval().requires_grad_(False)
        device = workers.device
        self.use_bfloat16 = schedule.precision == "bfloat16" or (
            schedule.precision == "auto" and has_fast_bfloat16(device)
        )
        self.compute_gradients: Callable[[Any], Losses] = self._compute_gradients
        if device.type == "cuda" and schedule.replay and can_replay(trainable):
            self.compute_gradients = GraphReplayer(self._compute_gradients, self.parameters, device)

    def unfreeze_modules(self) -> None:
        if self.frozen_modules:
            self.frozen_modules = []
            self.trainable.train()
            for parameter in self.parameters:
                parameter.requires_grad_()

    def run_step(self, batch: Any, step: int) -> dict[str, float]:
        """Run the 1-based step number `step`, and return the loss of each updated group."""
        if step > self.schedule.freeze_for * self.schedule.steps:
            self.unfreeze_modules()
        self.snapshots.reverse()
        torch._foreach_copy_(self.snapshots[0], self.state_tensors)
        learning_rate = self.schedule.compute_learning_rate(step - 1)
        updates = [
            self._update_parameters(sub_batch, learning_rate)
            for sub_batch in self.trainable.split_batch(batch)
        ]
        group_names, losses = zip(*updates, strict=True)
        # This is the step's only device synchronisation.
        *loss_values, norm = torch.cat([*losses, self._compute_parameter_norm()[None]]).tolist()
        if not math.isfinite(sum(loss_values)):
            raise self._roll_back(self.snapshots[1], step, "the loss is not finite")
        if not norm < MAX_NORM_GROWTH * max(self.parameter_norm, _MIN_REFERENCE_NORM):
            cause = f"the parameter norm grew from {self.parameter_norm:.3g} to {norm:.3g}"
            raise self._roll_back(self.snapshots[0], step, cause)
        self.parameter_norm = norm
        loss_by_group = dict(zip(chain(*group_names), loss_values, strict=True))
        return {name: loss_by_group[name] for name in self.groups if name in loss_by_group}

    def get_optimiser_state(self) -> dict[str, Tensor]:
        """Return the state tensors of all optimisers, with the group index as key prefix."""
        return {
            f"{group_index}/{key}": tensor
            for group_index, optimiser in enumerate(self.optimisers.values())
            for key, tensor in optimiser.get_state().items()
        }

    def load_optimiser_state(self, state: dict[str, Tensor]) -> None:
        for group_index, optimiser in enumerate(self.optimisers.values()):
            prefix = f"{group_index}/"
            optimiser.load_state(
                {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
            )

    def _update_parameters(self, batch: Any, learning_rate: float) -> tuple[list[str], Tensor]:
        """Update the groups that have a loss on `batch`, and return their names and losses."""
        loss_by_group = self.compute_gradients(batch)
        group_names = list(loss_by_group)
        losses = torch.stack(list(loss_by_group.values()))
        if self.workers.count > 1:
            self._all_reduce_gradients(losses)
        self._clip_gradients([self.groups[name] for name in group_names])
        for name in group_names:
            self.optimisers[name].apply_gradients(learning_rate)
        return group_names, losses

    def _compute_gradients(self, batch: Any) -> Losses:
        """Backpropagate each group's loss into that group only, and return the losses."""
        device = self.workers.device
        with torch.autocast(device.type, torch.bfloat16, self.use_bfloat16):
            losses = self.trainable.loss(move_to_device(batch, device))
        group_names = [name for name in self.groups if name in losses]
        require(
            bool(group_names),
            f"The model's loss keys {list(losses)} match none of its parameter groups "
            f"{list(self.groups)}.",
        )
        for name in group_names:
            if losses[name].requires_grad:  # False if it depends only on frozen parameters.
                inputs = [parameter for parameter in self.groups[name] if parameter.requires_grad]
                # The losses share one autograd graph, which only the last backward pass frees.
                losses[name].backward(inputs=inputs, retain_graph=name != group_names[-1])
        return {name: losses[name].detach().float() for name in group_names}

    def _all_reduce_gradients(self, losses: Tensor) -> None:
        """Average `losses`, gradients and buffers over processes, weighted by their task counts."""
        buffers = [buffer for buffer in self.trainable.buffers() if buffer.is_floating_point()]
        task_count = self.schedule.tasks
        task_fraction = len(self.workers.select_shard(range(task_count))) / task_count
        tensors = [losses, *_get_gradients(self.parameters), *buffers]
        self.workers.all_reduce_tensors(tensors, task_fraction)

    def _clip_gradients(self, groups: list[list[nn.Parameter]]) -> None:
        schedule = self.schedule
        if schedule.clip_each_part and not schedule.clip_each_tensor:
            groups = self.parameters_by_child
        for parameters in groups:
            gradients = _get_gradients(parameters)
            if not gradients:
                continue
            if schedule.clip_entries:
                nn.utils.clip_grad_value_(parameters, schedule.clip_entries)
            if schedule.clip and schedule.clip_each_tensor:
                scales = schedule.clip / torch.stack(torch._foreach_norm(gradients))
                torch._foreach_mul_(gradients, scales.clamp_max_(1).unbind())
            elif schedule.clip:
                nn.utils.clip_grad_norm_(parameters, schedule.clip, foreach=True)

    @torch.no_grad()
    def _compute_parameter_norm(self) -> Tensor:
        return torch.stack(torch._foreach_norm(tuple(self.parameters))).norm().float()

    def _roll_back(self, snapshot: list[Tensor], step: int, cause: str) -> TrainingDiverged:
        """Restore `snapshot`, and return the error for the caller to raise."""
        torch._foreach_copy_(self.state_tensors, snapshot)
        return TrainingDiverged(
            f"Training diverged at step {step}: {cause}. The last valid weights were restored. "
            f"Try a learning_rate below {self.schedule.learning_rate:g}."
        )


def _get_gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
