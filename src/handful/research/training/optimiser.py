"""The optimiser of one parameter group."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn

from handful.research.training.schedule import Schedule


class GroupOptimiser:
    """A torch optimiser with per-parameter learning rate factors and selective weight decay."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        schedule: Schedule,
        rate_factors: Mapping[Tensor, float],
        decayed_parameters: Container[Tensor],
    ) -> None:
        self.parameters = parameters
        parameters_by_settings: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in parameters:
            weight_decay = schedule.weight_decay if parameter in decayed_parameters else 0.0
            settings = (rate_factors.get(parameter, 1.0), weight_decay)
            parameters_by_settings.setdefault(settings, []).append(parameter)
        self.optimiser = schedule.create_optimiser(
            [
                {"params": members, "factor": factor, "weight_decay": weight_decay}
                for (factor, weight_decay), members in parameters_by_settings.items()
            ]
        )

    def apply_gradients(self, learning_rate: float) -> None:
        """Update the parameters, then clear their gradients."""
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate * group["factor"]
        self.optimiser.step()
        self.optimiser.zero_grad()

    def get_state(self) -> dict[str, Tensor]:
        """Return the state tensors, keyed "INDEX/NAME" by the index in `self.parameters`."""
        return {
            f"{index}/{name}": tensor
            for index, parameter in enumerate(self.parameters)
            for name, tensor in self.optimiser.state.get(parameter, {}).items()
            if tensor is not None
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Load a `state` that `get_state` returned."""
        state_dict = self.optimiser.state_dict()
        ordered_parameters = [
            parameter for group in self.optimiser.param_groups for parameter in group["params"]
        ]
        torch_indices = {parameter: index for index, parameter in enumerate(ordered_parameters)}
        for key, tensor in state.items():
            index, name = key.split("/")
            parameter = self.parameters[int(index)]
            if tensor.shape == parameter.shape and tensor.ndim:
                # Fused kernels require the parameter's memory layout.
                tensor = torch.empty_like(parameter).copy_(tensor)
            state_dict["state"].setdefault(torch_indices[parameter], {})[name] = tensor
        self.optimiser.load_state_dict(state_dict)
