"""Baselines for methods that no library has: one episode at a time, in standard layers."""

from contextlib import contextmanager
from functools import partial
from itertools import chain
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.baseline_recurrent import use_reference_recurrence
from handful.research.episodes.devices import move_to_device
from handful.research.episodes.modes import use_evaluation_mode
from handful.research.methods import metagan
from handful.research.methods.tadam import TaskEmbedding
from handful.research.networks import inner_loop as inner
from handful.research.networks import pair_blocks, resnet12, shared_statistics
from handful.research.networks.conv4 import ConvBlock


def _forward_reference_block(self, x):
    x = self.norm(self.conv(x.contiguous())).relu()
    return F.max_pool2d(x, 2) if self.pool else x


def _forward_reference_resnet_layer(self, x, film=None):
    conv, norm = self
    x = norm(conv(x))
    if film is None:
        return x
    gamma, beta = (modulation[:, None, :, None, None] for modulation in film)
    return (gamma * x.unflatten(0, (len(gamma), -1)) + beta).flatten(0, 1)


def _forward_reference_task_embedding(self, tasks):
    def apply_layers(layers):
        x = F.silu(layers.project(tasks))
        x = F.silu(x + layers.middle(x)) if self.original else x + F.silu(layers.middle(x))
        return x + layers.last(x)

    layers = zip(self.multipliers, self.gains, self.shifts, strict=True)
    return [
        (1 + gamma0 * apply_layers(h), beta0 * apply_layers(g)) for (gamma0, beta0), h, g in layers
    ]


def _normalize_reference_batch(x, *running, **settings):
    return F.batch_norm(x, *running, **settings), partial(
        shared_statistics.compute_channel_statistics, x
    )


@contextmanager
def use_reference_layers(model):
    """Replace the optimized layers of `model` with standard torch layers within the context."""
    for weights in model.parameters():
        weights.data = weights.data.clone(memory_format=torch.contiguous_format)
    with (
        mock.patch.object(ConvBlock, "forward", _forward_reference_block),
        mock.patch.object(resnet12._Layer, "forward", _forward_reference_resnet_layer),
        mock.patch.object(TaskEmbedding, "forward", _forward_reference_task_embedding),
        mock.patch.object(pair_blocks, "is_training_on_cpu", lambda *_: False),
        mock.patch.object(shared_statistics, "normalise_batch", _normalize_reference_batch),
        mock.patch.object(
            metagan, "precompute_gan_gradients", lambda main, other, *_: (main, other)
        ),
        mock.patch.object(inner, "convolve_per_task", torch.conv2d),
        mock.patch.object(torch, "vmap", side_effect=RuntimeError),  # Falls back to a loop.
        use_reference_recurrence(),
    ):
        yield


def create_baseline_step(model, source, tasks, device):
    """Return a function that runs one training step, one episode at a time."""
    groups = model.to(device).train().groups()
    optimiser = torch.optim.Adam(dict.fromkeys(chain(*groups.values())))

    def run_step():
        optimiser.zero_grad()
        for episode in source.iter_batches(range(tasks), 1):
            losses = model.loss(move_to_device(episode.map_inputs(torch.Tensor.contiguous), device))
            for name, loss in losses.items():
                loss.backward(inputs=groups[name], retain_graph=True)
        optimiser.step()
        losses["main"].item()

    return run_step


def evaluate_in_loop(learner, sampler, episodes, device):
    with use_evaluation_mode(learner.to(device)):
        for index in range(episodes):
            episode = move_to_device(sampler.sample(range(index, index + 1)), device)
            logits = learner.predict(learner.adapt(episode.support), episode.queries)
            (logits.argmax(2) == episode.targets).float().mean().item()


def count_flops(function):
    """Count the floating-point operations in matmuls and convolutions of `function()`."""
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = mock.MagicMock(parents={"Global"})  # Its hooks break `autograd.grad`.
    with counter:
        function()
    return counter.get_total_flops()
