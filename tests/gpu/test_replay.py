"""A step replayed from a CUDA graph equals an eager step."""

from collections import Counter

import pytest
import safetensors.torch
import torch
from research_helpers import MAIN_RECIPES

from handful.research.training import replay, step_executor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# ResNet-18 is never replayed.
REPLAYED_RECIPES = [name for name in MAIN_RECIPES if name != "team-cub100"]
# Atomic additions make some backward kernels non-deterministic in their last bits.
MAX_RELATIVE_ERROR = {"float32": 1e-4, "bfloat16": 1e-2}


@pytest.fixture(autouse=True)
def use_deterministic_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def compute_relative_error(actual, expected):
    actual, expected = (
        torch.cat([tensor.flatten().double() for tensor in tensors])
        for tensors in (actual, expected)
    )
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-12))


@pytest.fixture
def replay_errors(monkeypatch):
    """Repeat each replayed update eagerly from the same state, and list the relative errors.

    Comparing single updates keeps training from amplifying rounding errors.
    """
    errors = []

    class CheckedReplayer(replay.GraphReplayer):
        def __call__(self, batch):
            buffers = list(self.compute_gradients.__self__.trainable.buffers())
            initial_buffers = [buffer.clone() for buffer in buffers]
            with torch.random.fork_rng([self.device]):
                expected = self.copy_outputs(self._run_eagerly(batch), buffers)
            for parameter in self.parameters:
                parameter.grad = None
            for buffer, initial in zip(buffers, initial_buffers, strict=True):
                buffer.copy_(initial)
            losses = super().__call__(batch)
            actual = self.copy_outputs(losses, buffers)
            if self.graphs:
                errors.extend(map(compute_relative_error, actual, expected))
            return losses

        def copy_outputs(self, losses, buffers):
            gradients = [
                parameter.grad for parameter in self.parameters if parameter.grad is not None
            ]
            placeholder = torch.ones(1, device=self.device)
            groups = (losses.values(), gradients, buffers)
            return [[tensor.clone() for tensor in group] or [placeholder] for group in groups]

    monkeypatch.setattr(step_executor, "GraphReplayer", CheckedReplayer)
    return errors


@pytest.mark.parametrize("precision", MAX_RELATIVE_ERROR)
@pytest.mark.parametrize("recipe", REPLAYED_RECIPES)
def test_replayed_losses_gradients_and_buffers_equal_eager_ones(
    train, replay_errors, recipe, precision
):
    changes = {
        "train.precision": precision,
        "train.steps": 16,
        "train.validate_every": 8,
        "train.learning_rate": 1e-3,
    }
    outcome = train("--device=cuda", recipe=recipe, changes=changes)
    assert outcome.status == 0, outcome.err
    assert max(replay_errors) < MAX_RELATIVE_ERROR[precision]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_two_update_types_give_identical_weights_over_a_full_schedule(
    train, tmp_path, monkeypatch, precision
):
    """TADAM alternates two graphs with separate momenta, clips in place and decays its rate."""
    replay_counts, replay_graph = Counter(), torch.cuda.CUDAGraph.replay

    def count_replay(graph):
        replay_counts[id(graph)] += 1
        replay_graph(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", count_replay)
    changes = {"train.precision": precision, "train.steps": 90, "train.validate_every": 30}
    weights = {}
    for enabled in ("false", "true"):
        outcome = train(
            "--device=cuda",
            recipe="tadam-fc100-5shot",
            output=enabled,
            changes=changes | {"train.replay": enabled},
        )
        assert outcome.status == 0, outcome.err
        weights[enabled] = safetensors.torch.load_file(tmp_path / enabled / "last.safetensors")
    assert len(replay_counts) == 2
    assert min(replay_counts.values()) > 20
    torch.testing.assert_close(weights["true"], weights["false"], rtol=0, atol=0)
