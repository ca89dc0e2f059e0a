import copy

import numpy as np
import pytest
import torch
from research_helpers import make_gaussian_clusters
from torch import nn

from handful import (
    Conv4,
    Embedded,
    EpisodeSampler,
    ProtoNet,
    ResNet18,
    Ridge,
    Schedule,
    Siamese,
    evaluate,
    train,
)
from handful.research.episodes.episode import BatchSource
from handful.research.episodes.learner import Trainable
from handful.research.evaluation.scores import EvaluationScores
from handful.research.training.replay import can_replay
from handful.utils.errors import SettingError, TrainingDiverged

SGD = {"optimiser": "sgd", "momentum": 0, "precision": "float32"}


class IndexSource(BatchSource):
    def sample(self, indices):
        return torch.tensor(indices)


class UnitGradientModel(Trainable):
    """The loss equals the single weight, so SGD decreases it by the learning rate per step."""

    def __init__(self, nan_index=None):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.nan_index = nan_index
        self.batches = []

    def loss(self, batch):
        self.batches.append(batch.tolist())
        return {"main": self.weight * (float("nan") if self.nan_index in batch.tolist() else 1)}


def create_validator(*accuracies):
    remaining = iter(accuracies)
    return lambda: EvaluationScores(np.full(2, next(remaining)), False, 0.0)


def test_train_uses_consecutive_indices_and_decays_learning_rate():
    model = UnitGradientModel()
    schedule = Schedule(steps=4, tasks=2, learning_rate=1, decay_every=2, decay_at=(0.75,), **SGD)
    train(model, IndexSource(), schedule)
    assert model.batches == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert model.weight.item() == -(1 + 1 + 0.5 + 0.25)


def test_clip_limits_gradient_norm():
    model = UnitGradientModel()
    train(model, IndexSource(), Schedule(steps=1, learning_rate=1, clip=0.25, **SGD))
    assert model.weight.item() == pytest.approx(-0.25, abs=1e-5)


def test_frozen_modules_are_unchanged_until_unfrozen():
    model = Embedded(nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8)), Siamese((8,)))
    initial_state = copy.deepcopy(model.state_dict())
    changed_modules = []

    def validate():
        state = model.state_dict()
        changed_keys = [key for key in state if not torch.equal(state[key], initial_state[key])]
        changed_modules.append({key.split(".")[0] for key in changed_keys})
        return create_validator(0.5)()

    schedule = Schedule(steps=4, validate_every=2, freeze=["backbone"], freeze_for=0.5)
    train(model, EpisodeSampler(make_gaussian_clusters()), schedule, validate, device="cpu")
    assert changed_modules == [{"head"}, {"head", "backbone"}]


def test_clip_each_part_clips_child_modules_separately():
    class TwoChildModel(Trainable):
        def __init__(self):
            super().__init__()
            self.small_gradient = UnitGradientModel()
            self.large_gradient = UnitGradientModel()

        def loss(self, batch):
            return {"main": 0.1 * self.small_gradient.weight + 100 * self.large_gradient.weight}

    model = TwoChildModel()
    train(
        model,
        IndexSource(),
        Schedule(steps=1, learning_rate=1, clip=0.5, clip_each_part=True, **SGD),
    )
    assert [child.weight.item() for child in model.children()] == pytest.approx([-0.1, -0.5])


def test_per_tensor_clipping_and_matrix_only_weight_decay():
    class LinearAndTableModel(Trainable):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(1, 1)
            self.table = nn.Parameter(torch.ones(1, 1))
            nn.utils.vector_to_parameters(torch.ones(3), self.parameters())

        def loss(self, batch):
            return {"main": (9 * self.linear.weight + self.linear.bias / 8 + 0 * self.table).sum()}

    model = LinearAndTableModel()
    settings = {"clip_each_tensor": True, "weight_decay": 0.25, "weight_decay_on": "matrices"}
    train(model, IndexSource(), Schedule(steps=1, learning_rate=1, clip=0.5, **settings, **SGD))
    assert [parameter.item() for parameter in model.parameters()] == [1, 1 - 0.5 - 0.25, 1 - 1 / 8]


class TwoUpdateModel(UnitGradientModel):
    """Updates the single weight twice per step, with two optimisers."""

    def groups(self):
        return {"main": [self.weight], "first": [self.weight]}

    def split_batch(self, batch):
        return [-1 - batch, batch]

    def loss(self, batch):
        return {"first" if batch < 0 else "main": super().loss(batch)["main"]}


def test_sub_batch_updates_run_in_order_with_separate_momentum():
    model = TwoUpdateModel()
    schedule = Schedule(steps=2, learning_rate=1, **SGD | {"momentum": 0.5})
    [record] = train(model, IndexSource(), schedule).records
    assert model.weight.item() == -(1 + 1 + 1.5 + 1.5)
    assert record["loss"] == {"first": (0 - 2) / 2, "main": (-1 - 3.5) / 2}


@pytest.mark.parametrize("nan_index", [-3, 2])
def test_nan_in_either_update_rolls_back_whole_steps(nan_index):
    model = TwoUpdateModel(nan_index)
    with pytest.raises(TrainingDiverged, match="step 3"):
        train(model, IndexSource(), Schedule(steps=9, learning_rate=1, **SGD))
    assert model.weight.item() == -2


def test_early_stopping_restores_best_weights():
    model = UnitGradientModel()
    schedule = Schedule(steps=99, learning_rate=1, validate_every=2, patience=4, **SGD)
    history = train(model, IndexSource(), schedule, create_validator(0.5, 0.9, 0.7, 0.9))
    assert (history.steps, history.best_step, history.best_score) == (8, 4, 0.9)
    assert model.weight.item() == -4


def test_nan_loss_raises_and_restores_last_valid_weights():
    model = UnitGradientModel(nan_index=3)
    with pytest.raises(TrainingDiverged, match="step 4"):
        train(model, IndexSource(), Schedule(steps=9, learning_rate=1, **SGD))
    assert model.weight.item() == -2  # The last weights with a finite loss.


def test_parameter_group_receives_only_its_loss_gradient():
    class AdversarialModel(Trainable):
        def __init__(self):
            super().__init__()
            self.a = nn.Parameter(torch.tensor(2.0))
            self.b = nn.Parameter(torch.tensor(3.0))

        def groups(self):
            return {"a": [self.a], "b": [self.b]}

        def loss(self, batch):
            product = self.a * self.b
            return {"a": product, "b": -product}

    model = AdversarialModel()
    train(model, IndexSource(), Schedule(steps=1, learning_rate=1, **SGD))
    assert (model.a.item(), model.b.item()) == (2 - 3, 3 + 2)


def test_validation_does_not_affect_training_of_custom_backbone():
    sampler = EpisodeSampler(make_gaussian_clusters(noise=1.0))
    model = Embedded(nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8)), ProtoNet())
    validated_model = copy.deepcopy(model)
    initial_scores = evaluate(model, sampler, 200)
    schedule = Schedule(steps=60, learning_rate=0.02, validate_every=20)
    get_increasing_scores = create_validator(1, 2, 3)

    def validate():
        evaluate(validated_model, sampler, 5)
        return get_increasing_scores()

    train(model, sampler, schedule)
    train(validated_model, sampler, schedule, validate)
    torch.testing.assert_close(model.state_dict(), validated_model.state_dict())
    assert evaluate(model, sampler, 200).accuracy > initial_scores.accuracy + 0.05


def test_can_replay_requires_known_modules_without_hooks():
    model = Embedded(Conv4(), ProtoNet())
    assert can_replay(model)
    assert not any(
        map(
            can_replay,
            [UnitGradientModel(), Embedded(ResNet18(), ProtoNet()), Embedded(Conv4(), Ridge())],
        )
    )
    model.backbone.register_forward_hook(print)
    assert not can_replay(model)


def test_train_rejects_model_without_parameters():
    with pytest.raises(SettingError, match="nothing to train"):
        train(ProtoNet(), EpisodeSampler(make_gaussian_clusters()), Schedule(steps=1))
