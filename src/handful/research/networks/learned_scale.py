"""A learnable positive scalar, such as a temperature or a penalty."""

import torch
from torch import Tensor, nn

from handful.utils.errors import require


class LearnedScale(nn.Module):
    """The value of the option `name`, times a learned factor that is initially 1.

    The factor is parameterised by its logarithm, so it stays positive and its updates are relative.
    Only the factor is saved, so overriding the option on a trained run still takes effect.
    """

    def __init__(self, name: str, initial_value: float) -> None:
        super().__init__()
        require(initial_value > 0, f"{name} must be positive, got {initial_value}.")
        self.initial_value = initial_value
        self.log_factor = nn.Parameter(torch.zeros(()))

    def forward(self) -> Tensor:
        return self.initial_value * self.log_factor.exp()
