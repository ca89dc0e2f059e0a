"""CUDA-specific behaviour. Other tests also use the GPU unless they select a device."""

import json

import pytest
import torch
from research_helpers import MAIN_RECIPES, make_pattern_images

from handful import Conv4, Embedded, EpisodeSampler, ProtoNet, Run, Schedule, train
from handful.research.networks.episodic_metric import _compute_largest_eigenvalue
from handful.research.training import replay

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def deterministic_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def captured_graphs(monkeypatch):
    graphs = []
    capture_graph = replay.GraphReplayer._capture_graph

    def record_capture(replayer, batch):
        graphs.append(capture_graph(replayer, batch))
        return graphs[-1]

    monkeypatch.setattr(replay.GraphReplayer, "_capture_graph", record_capture)
    return graphs


@pytest.mark.parametrize("recipe", [name for name in MAIN_RECIPES if name != "team-cub100"])
def test_replayed_losses_match_eager_and_cpu_evaluation_matches_gpu(
    train, handful, recipe, tmp_path, captured_graphs
):
    changes = {
        "train.precision": "float32",
        "train.steps": 12,
        "train.learning_rate": 1e-3,
    }
    losses = []
    for replayed in ("false", "true"):
        outcome = train(
            "--device=cuda",
            recipe=recipe,
            output=replayed,
            changes=changes | {"train.replay": replayed},
        )
        assert outcome.status == 0, outcome.err
        assert bool(captured_graphs) == (replayed == "true")
        losses.append(
            [record["loss"]["main"] for record in Run.open(tmp_path / replayed).read_records()]
        )
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    arguments = (
        "evaluate",
        tmp_path / "true",
        "--queries=3",
        "--episodes=30",
        "--json",
        "--device",
    )
    on_cpu, on_gpu = (json.loads(handful(*arguments, name).out)[0] for name in ("cpu", "cuda"))
    assert on_gpu["accuracy"] == pytest.approx(on_cpu["accuracy"], abs=0.03)


def test_custom_module_runs_eagerly_with_data_on_gpu(captured_graphs):
    class CallCounter(torch.nn.Module):
        call_count = 0

        def forward(self, x):
            self.call_count += 1
            return x

    class DeviceCheckingSampler(EpisodeSampler):
        def gather_episode(self, plan, buffer=None):
            assert self.data.x.is_cuda
            return super().gather_episode(plan, buffer)

    counter = CallCounter()
    model = Embedded(torch.nn.Sequential(Conv4(1, width=4), counter), ProtoNet())
    train(
        model,
        DeviceCheckingSampler(make_pattern_images(), queries=2),
        Schedule(steps=10),
        device="cuda",
    )
    assert (counter.call_count, captured_graphs) == (10, [])


def test_largest_eigenvalue_matches_cpu():
    factor = torch.randn(8, 30, 40)
    gram_matrix = factor @ factor.mT
    expected = _compute_largest_eigenvalue(gram_matrix)
    torch.testing.assert_close(
        _compute_largest_eigenvalue(gram_matrix.cuda()).cpu(), expected, rtol=1e-3, atol=0
    )
