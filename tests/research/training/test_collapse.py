from types import SimpleNamespace

import numpy as np
import pytest
import torch
from research_helpers import make_gaussian_clusters
from torch import nn

from handful import Embedded, EpisodeSampler, ProtoNet, Run
from handful.research.evaluation.scores import EvaluationScores
from handful.research.experiments import collapse
from handful.research.experiments.training_plan import TrainingPlan
from handful.research.recipes.loading import load_recipe
from handful.research.training.history import History
from handful.utils.errors import TrainingCollapsed

LONG_RUN_STEPS = collapse.MIN_STEPS_FOR_ERROR


class RandomBackbone(nn.Module):
    def forward(self, x):
        return torch.randn_like(x)


class ConstantBackbone(nn.Module):
    def forward(self, x):
        return torch.zeros_like(x)


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(
        collapse.logger, "warning", lambda text, *arguments: messages.append(text % arguments)
    )
    return messages


def create_plan(backbone=nn.Identity, validate=None):
    run = SimpleNamespace(directory="run", recipe=load_recipe("protonet-omniglot"))
    return TrainingPlan(
        run, Embedded(backbone(), ProtoNet()), EpisodeSampler(make_gaussian_clusters()), validate
    )


def create_history(steps, *accuracies, ci95=0.005, finished=True, slope=1e-4):
    records = [
        {"loss": {"main": 1 - slope * index}, "validation": {"accuracy": accuracy, "ci95": ci95}}
        for index, accuracy in enumerate(accuracies)
    ]
    return History(records, steps, best_step=50, finished=finished)


def run_collapse_check(backbone, *arguments, **options):
    collapse.check_for_collapse(
        create_plan(backbone), create_history(*arguments, **options), torch.device("cpu")
    )


@pytest.mark.parametrize(
    ("backbone", "steps", "accuracies", "message"),
    [
        (ConstantBackbone, 100, [], "the same prediction"),
        (ConstantBackbone, 100, [0.2], "the same prediction"),
        (
            RandomBackbone,
            LONG_RUN_STEPS,
            [],
            r"on training episodes is (19|20)\.\d\d%, where guessing gives 20",
        ),
        (RandomBackbone, LONG_RUN_STEPS, [0.2, 0.21, 0.2], "validation accuracy is 21.00%"),
    ],
)
def test_constant_or_chance_level_model_raises(backbone, steps, accuracies, message):
    with pytest.raises(TrainingCollapsed, match=message):
        run_collapse_check(backbone, steps, *accuracies)


def test_short_chance_level_run_raises_only_if_loss_is_constant(warnings):
    with pytest.raises(TrainingCollapsed, match=r"stopped changing.*learning_rate below 0\.00"):
        run_collapse_check(RandomBackbone, 300, 0.2, 0.2, slope=0)
    run_collapse_check(nn.Identity, 300, 0.9, 0.9, slope=0)
    assert warnings == []


def test_collapse_check_has_no_false_positives(warnings):
    run_collapse_check(ConstantBackbone, 8, 0.2)
    run_collapse_check(ConstantBackbone, LONG_RUN_STEPS, 0.2, finished=False)
    run_collapse_check(nn.Identity, LONG_RUN_STEPS)
    run_collapse_check(nn.Identity, LONG_RUN_STEPS, 0.2, 0.2, 0.2, 0.8)
    run_collapse_check(nn.Identity, LONG_RUN_STEPS, 0.9, 0.2, 0.8)
    run_collapse_check(nn.Identity, LONG_RUN_STEPS, 0.3, 0.2, ci95=0.1)
    run_collapse_check(nn.Identity, LONG_RUN_STEPS, 0.22, ci95=0.1)
    assert warnings == []


def test_short_chance_level_run_and_late_collapse_log_warnings(warnings):
    run_collapse_check(RandomBackbone, LONG_RUN_STEPS - 1, 0.2, 0.2)
    run_collapse_check(nn.Identity, LONG_RUN_STEPS, 0.9, 0.2)
    assert "train for more steps" in warnings[0]
    assert "fell to chance, 20.00%, after step 50, whose weights are saved" in warnings[1]


def test_collapse_warning_is_logged_once_after_resume(warnings):
    scores = (EvaluationScores(np.full(2, accuracy), False, 0.0) for accuracy in (0.2, 0.2))
    validate = collapse.monitor_validation(
        create_plan(validate=scores.__next__), create_history(500, 0.9)
    )
    for _ in range(2):
        assert validate().mean == 0.2
        assert len(warnings) == 1


@pytest.mark.parametrize("validate_every", [0, 4])
def test_collapsed_run_exits_with_error_and_remains_usable(
    train, handful, tmp_path, monkeypatch, validate_every
):
    monkeypatch.setattr(collapse, "MIN_STEPS", 8)
    monkeypatch.setattr(ProtoNet, "predict", lambda _, state, x: 0 * x @ state.mT)
    changes = {"train.validate_every": validate_every}
    for resume_arguments in ([], ["--resume"]):
        outcome = train(*resume_arguments, changes=changes)
        assert (outcome.status, "Training collapsed" in outcome.err) == (1, True)
    assert Run.open(tmp_path / "run").read_records()[-1]["step"] == 8
    assert handful("evaluate", tmp_path / "run", "--queries=3", "--episodes=2").status == 0


@pytest.mark.parametrize(
    "recipe", ["gcr-omniglot", "metagan-omniglot", "team-semi-cifar-fs", "maml-sinusoid"]
)
def test_collapse_check_supports_every_episode_type(train, monkeypatch, recipe):
    monkeypatch.setattr(collapse, "MIN_STEPS", 2)
    monkeypatch.setattr(collapse, "_LARGE_EPISODE_COUNT", 5)
    outcome = train(recipe=recipe, changes={"train.steps": 2, "train.validate_every": 0})
    assert outcome.status == 0, outcome.err
