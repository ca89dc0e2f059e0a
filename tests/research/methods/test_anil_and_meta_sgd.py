"""ANIL and Meta-SGD: loss and gradients against an explicit per-task loop."""

import pytest
import torch
import torch.nn.functional as F
from research_helpers import make_gaussian_clusters

from handful import Anil, Embedded, EpisodeSampler, MetaSgd, Mlp, Run, Schedule, train

SAMPLER = EpisodeSampler(make_gaussian_clusters(), ways=3, shots=2, queries=4)
EPISODE = SAMPLER.sample(range(3)).map_inputs(torch.Tensor.double)


def assert_matches_reference(model, compute_query_logits):
    for weights in model.double().parameters():
        torch.nn.init.normal_(weights, std=0.3)
    tasks = zip(EPISODE.support.x, EPISODE.support.y, EPISODE.queries, strict=True)
    logits = torch.cat([compute_query_logits(*task) for task in tasks])
    losses = model.loss(EPISODE)["main"], F.cross_entropy(logits, EPISODE.targets.flatten())
    torch.testing.assert_close(*losses)
    actual, expected = (torch.autograd.grad(loss, list(model.parameters())) for loss in losses)
    torch.testing.assert_close(actual, expected)
    assert all(gradient.any() for gradient in actual)


def test_anil_matches_reference_loop():
    model = Embedded(Mlp(16, width=8), Anil((8,), ways=3, rate=0.3, steps=2))

    def compute_query_logits(x, y, queries):
        features = model.backbone(x)
        weight = model.head.weight
        bias = model.head.bias
        for _ in range(2):
            errors = ((features @ weight + bias).softmax(1) - F.one_hot(y)) / len(y)
            weight = weight - 0.3 * features.T @ errors
            bias = bias - 0.3 * errors.sum(0)
        return model.backbone(queries) @ weight + bias

    assert_matches_reference(model, compute_query_logits)


def test_meta_sgd_matches_reference_loop():
    model = MetaSgd(Mlp(16, width=8, depth=1), (8,), ways=3, rate=0.2)

    def run_network(x, weights):
        return F.linear(F.linear(x, *weights[:2]).relu(), *weights[2:])

    def compute_query_logits(x, y, queries):
        start = [*model.backbone.parameters(), *model.classifier.parameters()]
        loss = F.cross_entropy(run_network(x, start), y)
        steps = zip(
            start, model.rates, torch.autograd.grad(loss, start, create_graph=True), strict=True
        )
        return run_network(queries, [w - (0.2 + rate) * gradient for w, rate, gradient in steps])

    assert_matches_reference(model, compute_query_logits)


@pytest.mark.parametrize(
    ("model", "frozen_name"),
    [
        (Embedded(Mlp(16), Anil((40,), ways=3)), "head"),
        (MetaSgd(Mlp(16), (40,), ways=3), "backbone"),
        (MetaSgd(Mlp(16), (40,), ways=3), "rates"),
    ],
)
def test_frozen_submodule_is_not_trained(model, frozen_name):
    before = {name: weights.clone() for name, weights in model.named_parameters()}
    train(model, SAMPLER, Schedule(steps=2, freeze=(frozen_name,), freeze_for=1), device="cpu")
    changed_names = {
        name for name, parameter in model.named_parameters() if not parameter.equal(before[name])
    }
    assert changed_names
    assert not any(name.startswith(frozen_name) for name in changed_names)


@pytest.mark.parametrize("method", ["anil", "meta-sgd"])
def test_training_reduces_sinusoid_error(handful, tmp_path, method):
    changes = {"method.name": method, "method.rate": 0.002, "validation.episodes": 100}
    changes |= {"train.steps": 60, "train.validate_every": 20, "train.learning_rate": 0.01}
    settings = (f"--set={key}={value}" for key, value in changes.items())
    result = handful("train", "maml-sinusoid", "--output", tmp_path / "run", *settings)
    assert result.status == 0, result.err
    first, *_, last = (record["validation"] for record in Run.open(tmp_path / "run").read_records())
    assert last["squared_error"] < first["squared_error"]
