"""Training hyperparameters: step count, optimiser and learning rate schedule."""

from typing import Annotated, Any, Literal

import torch
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from handful.research.episodes.options import Settings

UnitInterval = Annotated[float, Field(ge=0, le=1)]


def flatten_toml_table(table: Any) -> Any:
    """Flatten nested tables into dotted keys, because TOML parses `head.scale = 1` as nested."""
    if not isinstance(table, dict):
        return table
    flattened: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flattened |= {
                f"{key}.{suffix}": leaf for suffix, leaf in flatten_toml_table(value).items()
            }
        else:
            flattened[key] = value
    return flattened


RateFactors = Annotated[dict[str, NonNegativeFloat], BeforeValidator(flatten_toml_table)]


class Schedule(Settings):
    """The settings of the training loop; the recipe reference describes every key.

    Example:
        >>> schedule = Schedule(steps=1000, learning_rate=0.1, decay_at=(0.5,))
        >>> schedule.compute_learning_rate(499), schedule.compute_learning_rate(500)
        (0.1, 0.05)
    """

    steps: PositiveInt
    tasks: PositiveInt = 1
    optimiser: Literal["adam", "sgd", "rmsprop"] = "adam"
    learning_rate: PositiveFloat = 1e-3
    rate_factors: RateFactors = Field(default_factory=dict)
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    weight_decay: NonNegativeFloat = 0.0
    weight_decay_on: Literal["all", "matrices"] = "all"
    weight_decay_except: tuple[str, ...] = ()
    decay: UnitInterval = 0.5
    decay_every: NonNegativeInt = 0
    decay_at: tuple[UnitInterval, ...] = ()
    anneal: bool = False
    clip: NonNegativeFloat = 0.0
    clip_entries: NonNegativeFloat = 0.0
    clip_each_part: bool = False
    clip_each_tensor: bool = False
    freeze: tuple[str, ...] = ()
    freeze_for: UnitInterval = 0.0
    validate_every: NonNegativeInt = 500
    patience: NonNegativeInt = 0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    replay: bool = True

    def compute_learning_rate(self, completed_steps: int) -> float:
        """Return the learning rate after step decay and linear annealing."""
        decay_count = sum(completed_steps >= fraction * self.steps for fraction in self.decay_at)
        if self.decay_every:
            decay_count += completed_steps // self.decay_every
        annealing_factor = 1 - completed_steps / self.steps if self.anneal else 1
        return self.learning_rate * self.decay**decay_count * annealing_factor

    def create_optimiser(self, param_groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Return the torch optimiser. Each of `param_groups` must set its `weight_decay`."""
        rate = self.learning_rate
        if self.optimiser == "sgd":
            return torch.optim.SGD(param_groups, rate, momentum=self.momentum, foreach=True)
        if self.optimiser == "rmsprop":
            return torch.optim.RMSprop(param_groups, rate, self.beta2, momentum=self.momentum)
        betas = (self.momentum, self.beta2)
        return torch.optim.Adam(param_groups, rate, betas, fused=True)
