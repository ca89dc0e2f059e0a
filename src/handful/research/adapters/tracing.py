"""Exporting torch modules and adapted learners as ONNX graphs."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from handful.encoders.features import DEFAULT_VIEW, Features, ImageFeatures
from handful.heads.onnx_head import OnnxHead
from handful.onnx.session import OPSET
from handful.utils.errors import InputError

if TYPE_CHECKING:
    import onnx


class _FunctionModule(nn.Module):
    """Wraps a function as a module, registering `owner` so that its weights are exported."""

    def __init__(self, function: Callable[[Tensor], Tensor], owner: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.owner = owner

    def forward(self, features: Tensor) -> Tensor:
        return self.function(features)


def trace_module(
    module: nn.Module,
    example_input: Tensor,
    *,
    input_name: str,
    output_name: str,
    description: str,
    dynamic_batch: bool = False,
) -> "onnx.ModelProto":
    """Export `module` in evaluation mode to ONNX.

    Args:
        description: The module's name in an error message.
        dynamic_batch: Accept any batch size, instead of only that of `example_input`.
    """
    try:
        with _suppress_exporter_warnings():
            program = torch.onnx.export(
                module.eval(),
                (example_input,),
                input_names=[input_name],
                output_names=[output_name],
                dynamic_shapes=[{0: "batch"}] if dynamic_batch else None,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"{description} cannot be exported as an ONNX graph. Choose another."
        ) from error
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for proto in (graph, *graph.node, *graph.value_info, *graph.initializer):
        del proto.metadata_props[:]  # These hold stack traces with local file paths.
    return model


def trace_head(
    compute_logits: Callable[[Tensor], Tensor], owner: nn.Module, examples: Features
) -> OnnxHead:
    """Export a function from features [n, ...] to logits, and verify it on some `examples`.

    Args:
        owner: The module that holds the weights of `compute_logits`.
    """
    name = type(owner).__name__
    sample = examples[np.linspace(0, len(examples) - 1, 7).astype(int)]
    inputs = torch.tensor(sample)
    with torch.no_grad():
        model = trace_module(
            _FunctionModule(compute_logits, owner),
            inputs[:3],
            input_name=DEFAULT_VIEW,
            output_name="logits",
            description=name,
            dynamic_batch=True,
        )
        expected = compute_logits(inputs).numpy()
    head = OnnxHead(model.SerializeToString(), (DEFAULT_VIEW,))
    actual = head.compute_logits(ImageFeatures({DEFAULT_VIEW: sample}))
    if not np.allclose(actual, expected, rtol=1e-3, atol=1e-2):
        raise InputError(
            f"The ONNX graph of {name} does not reproduce its logits. Choose another `method`."
        )
    return head


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    previous_level = logging.getLogger().manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
