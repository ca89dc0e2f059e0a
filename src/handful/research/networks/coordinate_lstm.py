"""A coordinate-wise LSTM: one small LSTM run on a separate sequence for each network weight.

Its matrix products are tiny, so it is bound by memory bandwidth. It processes the sequences in
chunks that fit the CPU cache, and its backward pass is hand-written to minimise passes over memory.
Tensors are laid out [units, sequences], so the values of each gate are contiguous.

Shapes: I inputs, H hidden units, O outputs, and n sequences.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from handful.research.episodes.modes import disable_autocast
from handful.research.networks.lstm import (
    LstmActivations,
    backpropagate_lstm_step,
    get_matmul_dtype,
    step_lstm,
)

_SEQUENCES_PER_CHUNK = 16384


class CoordinateLstm:
    """A stateful LSTM with a zero initial state. It is differentiable in its weights only.

    Args:
        cell: Maps the inputs and the hidden state to the gate pre-activations.
        readout: Matrix [O, H] from the hidden state to the outputs.
        sequence_count: The number of sequences, n.
    """

    def __init__(self, cell: nn.Linear, readout: Tensor, sequence_count: int) -> None:
        self.matrix = torch.cat([cell.bias[:, None], cell.weight], 1)
        self.readout = readout
        chunk_count = math.ceil(sequence_count / _SEQUENCES_PER_CHUNK) if readout.is_cpu else 1
        self.chunk_size = math.ceil(sequence_count / chunk_count)
        self.dtype = get_matmul_dtype(readout)
        zeros = readout.new_zeros(readout.shape[1], self.chunk_size, dtype=self.dtype)
        chunks = (
            zeros[:, : sequence_count - start]
            for start in range(0, sequence_count, self.chunk_size)
        )
        self.states = [(chunk, chunk) for chunk in chunks]

    def step(self, inputs: Tensor) -> Tensor:
        """Advance every sequence by one time step: `inputs` [I, n] to outputs [O, n]."""
        outputs = []
        with disable_autocast(inputs):
            ones = torch.ones_like(inputs[:1])  # The constant input of the bias column.
            chunks = torch.cat([ones, inputs.detach()]).to(self.dtype).split(self.chunk_size, 1)
            for index, chunk in enumerate(chunks):
                output, hidden, cell = _Step.apply(
                    self.matrix, self.readout, chunk, *self.states[index]
                )
                self.states[index] = hidden, cell
                outputs.append(output)
            return torch.cat(outputs, 1).to(inputs.dtype)


class _Step(torch.autograd.Function):
    """One time step. Returns the outputs, hidden state and cell state in the dtype of `inputs`."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, readout: Tensor, inputs: Tensor, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        matrix = matrix.to(inputs.dtype)
        readout = readout.to(inputs.dtype)
        columns = torch.cat([inputs, hidden])
        hidden, cell, activations = step_lstm(matrix @ columns, cell, 0)
        ctx.save_for_backward(matrix, readout, columns, hidden, *activations)
        return readout @ hidden, hidden, cell

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_outputs: Tensor, d_hidden: Tensor, d_cell: Tensor
    ) -> tuple[Tensor | None, ...]:
        matrix, readout, columns, hidden, *saved = ctx.saved_tensors
        with disable_autocast(hidden):
            d_outputs = d_outputs.contiguous()
            d_hidden = (readout.T @ d_outputs).add_(d_hidden)
            d_preactivations, d_cell = backpropagate_lstm_step(
                LstmActivations(*saved), d_hidden, d_cell, 0
            )
            d_matrix = (
                columns @ d_preactivations.T
            ).T  # Twice as fast as `d_preactivations @ columns.T`.
            recurrent = matrix[:, -len(hidden) :].T
            is_first_step = not ctx.needs_input_grad[3]
            d_state = (
                (None, None)
                if is_first_step
                else (recurrent.contiguous() @ d_preactivations, d_cell)
            )
            return d_matrix, d_outputs @ hidden.T, None, *d_state
