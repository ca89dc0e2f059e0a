import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from handful import Run, Schedule, train
from handful.research.episodes.episode import BatchSource
from handful.research.episodes.learner import Trainable
from handful.research.recipes.loading import load_recipe
from handful.research.training.step_executor import StepExecutor
from handful.research.training.workers import Workers
from handful.utils.errors import SettingError


class ConstantSource(BatchSource):
    def sample(self, indices):
        return torch.zeros(())


class NestedModel(Trainable):
    """Every gradient is 1."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        self.header = nn.Linear(1, 1)
        nn.utils.vector_to_parameters(torch.zeros(6), self.parameters())

    def loss(self, batch):
        return {"main": sum(parameter.sum() for parameter in self.parameters())}


def test_most_specific_rate_factor_scales_decayed_learning_rate():
    model = NestedModel()
    factors = {"head.1.bias": 0, "head": 0.5, "head.1": 0.25}
    sgd = {"optimiser": "sgd", "momentum": 0, "learning_rate": 0.5, "decay_every": 1}
    train(model, ConstantSource(), Schedule(steps=2, rate_factors=factors, **sgd))
    actual_factors = [parameter.item() / -0.75 for parameter in model.parameters()]
    assert actual_factors == [0.5, 0.5, 0.25, 0, 1, 1]


def test_optimiser_state_is_keyed_by_parameter_index():
    state = {f"0/{index}/momentum_buffer": torch.tensor([float(index)]) for index in range(6)}
    for index in (0, 2, 4):
        state[f"0/{index}/momentum_buffer"].unsqueeze_(0)
    factors = {"head.0.bias": 2, "header.weight": 2}
    model = NestedModel()
    schedule = Schedule(steps=1, optimiser="sgd", learning_rate=0.1, rate_factors=factors)
    executor = StepExecutor(model, schedule, Workers("cpu"))
    executor.load_optimiser_state(state)
    torch.testing.assert_close(executor.get_optimiser_state(), state)
    executor.run_step(torch.zeros(()), 1)
    expected = [
        -0.1 * factor * (1 + 0.9 * index) for index, factor in enumerate([1, 2, 1, 1, 2, 1])
    ]
    assert [parameter.item() for parameter in model.parameters()] == pytest.approx(expected)


def test_dotted_and_nested_rate_factor_keys_are_equivalent(tmp_path):
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text(
        'data.name = "folder"\nmethod.name = "protonet"\n'
        "train = { steps = 1, rate_factors = { head.a = 2, backbone = 3 } }"
    )

    def load_factors(changes):
        return load_recipe(recipe_path, changes).train.rate_factors

    assert load_factors({}) == {"head.a": 2, "backbone": 3}
    changes = {"train.rate_factors.head": 4, "train.rate_factors.head.a": 5}
    assert load_factors(changes) == {"head": 4, "head.a": 5, "backbone": 3}
    assert load_factors({"train.rate_factors": {"head.b": 6}}) == {"head.b": 6}
    for invalid_changes in ({"train.rate_factors.head": -1}, {"train.rate_factors": 0.1}):
        with pytest.raises(SettingError, match=r"Cannot use train\.rate_factors"):
            load_factors(invalid_changes)


def test_rate_factors_reject_unknown_module_name(train, tmp_path):
    outcome = train(changes={"train.rate_factors.backbon": 0.1})
    assert (outcome.status, "Did you mean 'backbone'?" in outcome.err) == (2, True)
    assert not (tmp_path / "run").exists()


def test_resume_preserves_rate_factors(train, handful, tmp_path):
    changes = {"train.rate_factors.backbone.blocks.1": 0.1}
    train(changes=changes, output="uninterrupted")
    train("--stop-after", "0s", changes=changes)
    assert handful("train", "protonet-folder", "--output", tmp_path / "run", "--resume").status == 0
    assert Run.open(tmp_path / "run").recipe.train.rate_factors == {"backbone.blocks.1": 0.1}
    final_weights = (
        load_file(tmp_path / name / "last.safetensors") for name in ("uninterrupted", "run")
    )
    torch.testing.assert_close(*final_weights, rtol=0, atol=0)
