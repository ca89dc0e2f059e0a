"""One LSTM step and its backward pass, for hand-written backpropagation through time.

Along `dim`, the pre-activations are ordered: input gate, forget gate, output gate, candidate.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from handful.research.episodes.modes import promote_to_float32

# Both take the output's gradient and the output, and can write into `grad_input`.
sigmoid_backward = torch.ops.aten.sigmoid_backward
tanh_backward = torch.ops.aten.tanh_backward


class LstmActivations(NamedTuple):
    """Intermediate values of one step that the backward pass needs."""

    gates: Tensor
    candidate: Tensor
    previous_cell: Tensor
    cell_tanh: Tensor


def get_matmul_dtype(like: Tensor) -> torch.dtype:
    """Return the dtype of a matrix product with `like` under the current autocast setting."""
    device = like.device.type
    uses_autocast = torch.is_autocast_enabled(device) and like.dtype != torch.float64
    return torch.get_autocast_dtype(device) if uses_autocast else like.dtype


def tanh(x: Tensor) -> Tensor:
    """Compute tanh to within 2e-7 from a sigmoid: `torch.tanh` is 10 times slower on AMD CPUs."""
    if not x.is_cpu:
        return x.tanh()
    return torch.rsub((promote_to_float32(x) * -2).sigmoid_(), 1, alpha=2).to(x.dtype)


def step_lstm(
    preactivations: Tensor, cell: Tensor, dim: int
) -> tuple[Tensor, Tensor, LstmActivations]:
    """Return the next hidden state, the next cell state and the values for the backward pass."""
    gates, candidate = preactivations.split(3 * cell.shape[dim], dim)
    gates = gates.sigmoid()
    candidate = tanh(candidate)
    input_gate, forget_gate, output_gate = gates.chunk(3, dim)
    next_cell = torch.addcmul(forget_gate * cell, input_gate, candidate)
    cell_tanh = tanh(next_cell)
    return output_gate * cell_tanh, next_cell, LstmActivations(gates, candidate, cell, cell_tanh)


def backpropagate_lstm_step(
    saved: LstmActivations, d_hidden: Tensor, d_cell: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the pre-activations and of the previous cell state."""
    input_gate, forget_gate, output_gate = saved.gates.chunk(3, dim)
    d_cell = tanh_backward(d_hidden * output_gate, saved.cell_tanh).add_(d_cell)
    shape = list(d_cell.shape)
    shape[dim] *= 4
    d_preactivations = d_cell.new_empty(shape)
    d_input_gate, d_forget_gate, d_output_gate, d_candidate = d_preactivations.chunk(4, dim)
    torch.mul(d_cell, saved.candidate, out=d_input_gate)
    torch.mul(d_cell, saved.previous_cell, out=d_forget_gate)
    torch.mul(d_hidden, saved.cell_tanh, out=d_output_gate)
    d_gates = d_preactivations.narrow(dim, 0, saved.gates.shape[dim])
    sigmoid_backward.grad_input(d_gates, saved.gates, grad_input=d_gates)
    tanh_backward.grad_input(d_cell * input_gate, saved.candidate, grad_input=d_candidate)
    return d_preactivations, d_cell.mul_(forget_gate)
