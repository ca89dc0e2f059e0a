"""Autograd reference implementations of MANN and Meta-Learner LSTM, shared with the tests."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F

from handful.research.episodes.modes import promote_to_float32
from handful.research.episodes.ops import encode_one_hot
from handful.research.methods import mann, meta_lstm
from handful.research.networks.lru_memory import Memory, select_least_used_rows


def _run_lstm_step(preactivations, cell, dim):
    gated, candidate = preactivations.split(3 * cell.shape[dim], dim)
    input_gate, forget_gate, output_gate = gated.sigmoid().chunk(3, dim)
    cell = torch.addcmul(forget_gate * cell.to(forget_gate.dtype), input_gate, candidate.tanh())
    return output_gate * cell.tanh(), cell


class _CoordinateLstm:
    def __init__(self, cell, readout, sequences):
        self.layer = cell
        self.readout = readout
        self.hidden = self.cell = readout.new_zeros(readout.shape[1], sequences)

    def step(self, inputs):
        columns = torch.cat([inputs.to(self.hidden.dtype), self.hidden])
        preactivations = torch.addmm(self.layer.bias[:, None], self.layer.weight, columns)
        self.hidden, self.cell = _run_lstm_step(preactivations, self.cell, 0)
        return promote_to_float32(self.readout @ self.hidden)


def _run_mann_step(self, memory, features):
    preactivations = features + self.from_state(
        torch.cat([memory.label, memory.read, memory.hidden], 1)
    )
    hidden, cell = _run_lstm_step(preactivations, memory.cell, 1)
    vectors, gate = self.access(hidden).unflatten(1, (self.heads, -1)).tensor_split([-1], 2)
    keys, written = vectors.tanh().chunk(2, 2)
    unused = select_least_used_rows(memory.usage, self.heads)
    write_weights = unused.lerp(memory.read_weights, gate.sigmoid())
    rows = torch.baddbmm(memory.rows * (1 - unused[:, 0, :, None]), write_weights.mT, written)
    gains = (rows.square().sum(2) + 1e-6).rsqrt().unsqueeze(1)
    read_weights = (F.normalize(keys, dim=2) @ rows.mT * gains).softmax(2)
    usage = self.decay * memory.usage + (read_weights + write_weights).detach().sum(1)
    read = (read_weights @ rows).flatten(1)
    return Memory(rows, usage, read_weights, read, hidden, cell, memory.label)


def _compute_mann_logits(self, x, y):
    memory = self.create_memory(x)
    outputs = []
    labels = encode_one_hot(y, self.ways, x)
    for features, label in zip(self._project_features(x).unbind(1), labels.unbind(1), strict=True):
        memory = _run_mann_step(self, memory, features)._replace(label=label)
        outputs.append(torch.cat([memory.hidden, memory.read], 1))
    return self.classifier(torch.stack(outputs, 1))


@contextmanager
def use_reference_recurrence():
    """Replace the optimized recurrences with the reference ones within the context."""
    with (
        mock.patch.object(meta_lstm, "CoordinateLstm", _CoordinateLstm),
        mock.patch.object(meta_lstm, "supports_grouped_conv4", lambda learner: False),
        mock.patch.object(mann.Mann, "step", _run_mann_step),
        mock.patch.object(mann.Mann, "compute_training_logits", _compute_mann_logits),
    ):
        yield
