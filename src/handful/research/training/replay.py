"""CUDA graph capture and replay of the forward and backward passes.

A few-shot step runs hundreds of small kernels, so launch overhead dominates. A replay executes no
Python code, so it is valid only for models that run the same kernels on all batches of one shape.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from handful.research.episodes.devices import move_to_device

type Losses = dict[str, Tensor]

# Excludes torchvision: replayed ResNet-18 steps have not been shown to equal eager ones. Loss
# curves cannot show it, because on the tests' small images a relative gradient error of 1e-7
# changes that network's loss by 0.5% within 12 steps.
_REPLAYABLE_PACKAGES = ("torch", "handful")
# Eager steps before capture, in which cuDNN and cuBLAS select algorithms and allocate workspaces.
_WARM_UP_STEPS = 3


def can_replay(model: nn.Module) -> bool:
    """Return True if every submodule is of a known replayable class and has no forward hooks."""
    return all(
        type(module).__module__.partition(".")[0] in _REPLAYABLE_PACKAGES
        and getattr(module, "replayable", True)
        and not (module._forward_hooks or module._forward_pre_hooks)
        for module in model.modules()
    )


@dataclass(frozen=True)
class _CapturedGraph:
    """A CUDA graph and the static tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    losses: Losses
    gradients: list[Tensor | None]


class GraphReplayer:
    """A drop-in replacement for `compute_gradients` that uses one CUDA graph per batch signature.

    Args:
        compute_gradients: Takes a batch, sets the gradients of `parameters` and returns the
            losses. The gradients must be None before each call.
    """

    def __init__(
        self,
        compute_gradients: Callable[[Any], Losses],
        parameters: list[nn.Parameter],
        device: torch.device,
    ) -> None:
        self.compute_gradients = compute_gradients
        self.parameters = parameters
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.call_counts: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, _CapturedGraph] = {}

    def __call__(self, batch: Any) -> Losses:
        tensors: list[Tensor] = []
        trainable_count = sum(parameter.requires_grad for parameter in self.parameters)
        signature = (_flatten_batch(batch, tensors), trainable_count)
        self.call_counts[signature] += 1
        if self.call_counts[signature] <= _WARM_UP_STEPS:
            return self._run_eagerly(batch)
        if signature not in self.graphs:
            self.graphs[signature] = self._capture_graph(batch)
        captured = self.graphs[signature]
        for static_input, tensor in zip(captured.inputs, tensors, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        captured.graph.replay()
        for parameter, gradient in zip(self.parameters, captured.gradients, strict=True):
            parameter.grad = gradient
        return captured.losses

    def _run_eagerly(self, batch: Any) -> Losses:
        caller_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller_stream)
        with torch.cuda.stream(self.stream):
            losses = self.compute_gradients(batch)
        caller_stream.wait_stream(self.stream)
        return losses

    def _capture_graph(self, batch: Any) -> _CapturedGraph:
        static_batch = move_to_device(batch, self.device, copy=True)
        inputs: list[Tensor] = []
        _flatten_batch(static_batch, inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            losses = self.compute_gradients(static_batch)
        gradients = [parameter.grad for parameter in self.parameters]
        return _CapturedGraph(graph, inputs, losses, gradients)


def _flatten_batch(batch: Any, tensors: list[Tensor]) -> Hashable:
    """Append the tensors of `batch` to `tensors`. Return its shapes, dtypes and other fields."""
    if isinstance(batch, Tensor):
        tensors.append(batch)
        return batch.shape, batch.dtype
    if is_dataclass(batch):
        return tuple(_flatten_batch(value, tensors) for value in vars(batch).values())
    return batch
