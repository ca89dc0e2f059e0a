"""MANN's recurrence: an LSTM controller with cosine reads and least-recently-used writes.

A sequence consists of thousands of tiny operations, so backpropagation through time is
hand-written. It makes fewer passes over the memory than autograd, and computes the gradient of each
weight matrix in one product over all time steps.

Shapes: E episodes, T steps, N classes, H units, R heads, and a memory of M rows of width W.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from handful.research.episodes.modes import disable_autocast
from handful.research.episodes.ops import compute_squared_norms, encode_one_hot
from handful.research.networks.lstm import (
    LstmActivations,
    backpropagate_lstm_step,
    get_matmul_dtype,
    sigmoid_backward,
    step_lstm,
    tanh,
    tanh_backward,
)


class Memory(NamedTuple):
    """The recurrent state."""

    rows: Tensor  # [E, M, W]
    usage: Tensor  # [E, M]
    read_weights: Tensor  # [E, R, M]
    read: Tensor  # [E, R * W]
    hidden: Tensor  # [E, H]
    cell: Tensor  # [E, H]
    label: Tensor  # [E, N], one-hot; zero before the first step


class Controller(NamedTuple):
    """The controller's weights. Matrix products use their dtype; all else uses the memory's."""

    from_state: Tensor  # [4 * H, N + R * W + H]
    access: Tensor  # [R * (2 * W + 1), H]
    access_bias: Tensor
    decay: float


class Trace(NamedTuple):
    """Intermediate values of one step that the backward pass needs, besides the two states."""

    state: Tensor  # [E, N + R * W + H]
    lstm: LstmActivations
    vectors: Tensor  # [E, R, 2 * W]: the read keys and the write vectors
    gate: Tensor  # [E, R, 1]
    least_used_rows: Tensor  # [E, R, M]
    retain_mask: Tensor  # [E, M, 1]
    write_weights: Tensor  # [E, R, M]
    key_norms: Tensor  # [E, R, 1]
    unit_keys: Tensor  # [E, R, W]
    inverse_row_norms: Tensor  # [E, 1, M]
    cosines: Tensor  # [E, R, M]


def select_least_used_rows(usage: Tensor, count: int) -> Tensor:
    """Return one-hot [E, count, M] of the least used rows, in ascending usage; distinct on ties."""
    return encode_one_hot(usage.topk(count, largest=False).indices, usage.shape[1], usage)


def step(controller: Controller, memory: Memory, features: Tensor) -> tuple[Memory, Trace]:
    """Advance by one time step. `features` [E, 4 * H] are the image's LSTM pre-activations."""
    head_count = memory.read_weights.shape[1]
    state = torch.cat([memory.label, memory.read, memory.hidden], 1)
    hidden, cell, lstm = step_lstm(
        features + _apply_linear(state, controller.from_state), memory.cell, 1
    )
    access = controller.access_bias + _apply_linear(hidden, controller.access)
    vectors, gate = access.unflatten(1, (head_count, -1)).tensor_split([-1], 2)
    vectors = tanh(vectors)
    gate = gate.sigmoid()
    keys, write_vectors = vectors.chunk(2, 2)

    least_used_rows = select_least_used_rows(memory.usage, head_count)
    retain_mask = 1 - least_used_rows[:, 0, :, None]
    write_weights = least_used_rows.lerp(memory.read_weights, gate)
    rows = (memory.rows * retain_mask).baddbmm_(write_weights.mT, write_vectors)

    key_norms = torch.linalg.vector_norm(keys, dim=2, keepdim=True).clamp_min(1e-12)
    # The epsilon bounds the gradient at rows that are nearly zero.
    keys = keys / key_norms
    inverse_row_norms = (compute_squared_norms(rows) + 1e-6).rsqrt().unsqueeze(1)
    cosines = keys.bmm(rows.mT) * inverse_row_norms
    read_weights = cosines.softmax(2)
    usage = (read_weights + write_weights).detach().sum(1).add(memory.usage, alpha=controller.decay)
    read = read_weights.bmm(rows).flatten(1)
    return (
        Memory(rows, usage, read_weights, read, hidden, cell, memory.label),
        Trace(
            state,
            lstm,
            vectors,
            gate,
            least_used_rows,
            retain_mask,
            write_weights,
            key_norms,
            keys,
            inverse_row_norms,
            cosines,
        ),
    )


def unroll(
    controller: Controller, memory: Memory, features: Tensor, labels: Tensor
) -> Iterator[tuple[Memory, Trace]]:
    """Yield each step of `features` [E, T, 4 * H]. `labels` [E, T, N] are input one step late."""
    for step_features, label in zip(features.unbind(1), labels.unbind(1), strict=True):
        memory, trace = step(controller, memory, step_features)
        memory = memory._replace(label=label)
        yield memory, trace


def get_output(memory: Memory) -> Tensor:
    """Return the classifier's input [E, H + R * W]: the hidden state and the read vectors."""
    return torch.cat([memory.hidden, memory.read], 1)


def run_sequence(controller: Controller, start: Memory, features: Tensor, labels: Tensor) -> Tensor:
    """Return the `get_output` of every step [E, T, H + R * W]. No gradient flows to `start`."""
    matmul_dtype = get_matmul_dtype(start.rows)
    with disable_autocast(features):
        return _Sequence.apply(features, *controller, start, labels, matmul_dtype)


def _apply_linear(x: Tensor, matrix: Tensor) -> Tensor:
    """Compute `x @ matrix.T` as `(matrix @ x.T).T`, which is faster when `x` has few rows."""
    return matrix.mm(x.to(matrix.dtype).T).T.to(x.dtype, memory_format=torch.contiguous_format)


class _Sequence(torch.autograd.Function):
    """The unrolled recurrence, with hand-written backpropagation through time."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, *arguments: Any) -> Tensor:
        from_state, access, bias, decay, start, labels, matmul_dtype = arguments
        controller = Controller(from_state.to(matmul_dtype), access.to(matmul_dtype), bias, decay)
        steps = unroll(controller, start, features.to(bias.dtype), labels)
        memories, ctx.traces = zip(*steps, strict=True)
        ctx.controller = controller
        ctx.memories = (start, *memories)
        return torch.stack([get_output(memory) for memory in memories], 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        with disable_autocast(d_outputs):
            memories = ctx.memories
            traces = ctx.traces
            controller = ctx.controller
            d_preactivations, d_access = _backpropagate_through_time(
                controller, memories, traces, d_outputs
            )
            states = torch.stack([trace.state for trace in traces], 1)
            hidden = torch.stack([memory.hidden for memory in memories[1:]], 1)
            matmul_dtype = controller.access.dtype
            d_matrices = (
                d_result.flatten(0, 1).to(matmul_dtype).T @ x.flatten(0, 1).to(matmul_dtype)
                for d_result, x in ((d_preactivations, states), (d_access, hidden))
            )
            return d_preactivations, *d_matrices, d_access.sum((0, 1)), None, None, None, None


def _backpropagate_through_time(
    controller: Controller, memories: list[Memory], traces: list[Trace], d_outputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients [E, T, ...] of the LSTM pre-activations and of the access vectors."""
    d_memory = Memory(*(torch.zeros_like(tensor) for tensor in memories[0]))
    sizes = [d_memory.read.shape[1], d_memory.hidden.shape[1]]
    to_state = controller.from_state[:, d_memory.label.shape[1] :].T.contiguous()
    to_hidden = controller.access.T.contiguous()
    d_read = d_memory.read
    d_hidden = d_memory.hidden
    d_cell = d_memory.cell
    gradients = []
    steps = zip(memories, memories[1:], traces, d_outputs.unbind(1), strict=False)
    for before, after, trace, d_output in reversed(list(steps)):
        d_output_hidden, d_output_read = d_output.split(sizes[::-1], 1)
        d_access = _backpropagate_memory_access(
            before, after, trace, d_memory, d_read + d_output_read
        )
        d_hidden = _apply_linear(d_access, to_hidden).add_(d_hidden).add_(d_output_hidden)
        d_preactivations, d_cell = backpropagate_lstm_step(trace.lstm, d_hidden, d_cell, 1)
        d_read, d_hidden = _apply_linear(d_preactivations, to_state).split(sizes, 1)
        gradients.append((d_preactivations, d_access))
    d_preactivation_steps, d_access_steps = zip(*reversed(gradients), strict=True)
    return torch.stack(d_preactivation_steps, 1), torch.stack(d_access_steps, 1)


def _backpropagate_memory_access(
    before: Memory, after: Memory, trace: Trace, d_memory: Memory, d_read: Tensor
) -> Tensor:
    """Return the gradient of one step's access vector.

    Updates `d_memory.rows` and `d_memory.read_weights` in place, from the gradients of the state
    `after` to those of the state `before`.
    """
    rows = after.rows
    keys = trace.unit_keys
    d_read = d_read.view_as(keys)
    d_weights = d_memory.read_weights.baddbmm_(d_read, rows.mT)
    d_cosines = torch._softmax_backward_data(d_weights, after.read_weights, 2, rows.dtype)
    d_products = d_cosines * trace.inverse_row_norms
    d_keys = d_products.bmm(rows)
    d_keys = d_keys.addcmul_(keys, (d_keys * keys).sum(2, True), value=-1).div_(trace.key_norms)
    # The rows contribute through the read, the product with the keys, and their norms in the
    # cosines.
    d_memory.rows.baddbmm_(
        torch.cat([after.read_weights, d_products], 1).mT, torch.cat([d_read, keys], 1)
    )
    d_memory.rows.addcmul_(
        rows, ((d_products * trace.cosines).sum(1, True) * trace.inverse_row_norms).mT, value=-1
    )

    d_write_vectors = trace.write_weights.bmm(d_memory.rows)
    d_weights = trace.vectors.chunk(2, 2)[1].bmm(d_memory.rows.mT)
    d_gate = (before.read_weights - trace.least_used_rows).mul_(d_weights).sum(2, True)
    d_memory.rows.mul_(trace.retain_mask)
    torch.mul(d_weights, trace.gate, out=d_memory.read_weights)
    d_vectors = tanh_backward(torch.cat([d_keys, d_write_vectors], 2), trace.vectors)
    return torch.cat([d_vectors, sigmoid_backward(d_gate, trace.gate)], 2).flatten(1)
