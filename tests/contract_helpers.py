"""The data, small learners and training routines of the method contract tests."""

from dataclasses import replace
from functools import cache

import torch
from research_helpers import make_pattern_images

from handful import Embedded, EpisodeSampler, ProtoNet, Schedule, evaluate, train
from handful.data.images.preprocessing import Preprocessing
from handful.registry import METHODS, MethodChoice
from handful.research.recipes.learners import LearnerInputs, build_learner
from handful.research.recipes.recipe import Recipe

DATA = make_pattern_images(class_count=12, class_size=25, image_size=24, noise=2.0)
SAMPLER = EpisodeSampler(DATA, ways=3, shots=2, queries=4)
# Options that reduce the training time of a method.
SMALL_OPTIONS = {
    "matching": {"scale": 5},
    "maml": {"steps": 2, "test_steps": 3},
    "fomaml": {"steps": 2, "test_steps": 3},
    "reptile": {"rate": 0.01, "steps": 3, "test_steps": 10},
    "meta-lstm": {"steps": 3, "hidden": 4},
    "logistic": {"steps": 10},
    "laplacian-shot": {"steps": 3},
    "tim": {"steps": 3},
    "pt-map": {"steps": 2, "sinkhorn_steps": 3},
    "mann": {"hidden": 48, "rows": 16, "width": 8, "heads": 1},
    "metagan": {"noise": 8, "width": 8},
    "baseline-plus-plus": {"steps": 10},
    "feat": {"temperature": 4, "dropout": 0.1},
    "anil": {"rate": 0.4, "steps": 2, "test_steps": 3},
}
VARIANTS = [
    "matching:fce=true:scale=10",
    "matching:metric=true:scale=10",
    "relation:transductive=true",
    "team:bank=true",
    "tadam:distance=cosine:learn_scale=true",
    "gcr:registration=false",
    "maml:transductive=true",
    "simpleshot:base_mean=true",
    "tim:solver=adam",
    "metagan:inner=maml",
    "baseline-plus-plus:centre=true",
]
METHOD_NAMES = [*METHODS, *VARIANTS]
# Training stops once the validation accuracy reaches this value.
TARGET_ACCURACY = 0.95
# These methods have expensive steps, and converge in fewer of them at a higher learning rate.
HIGH_RATE_METHODS = ("maml", "fomaml", "meta-lstm", "metagan")


def build_method(name):
    """Build a small untrained learner. Zero-shot methods use image features as attributes."""
    choice = MethodChoice.from_string(name)
    method = {"name": choice.name, **SMALL_OPTIONS.get(choice.name, {}), **choice.options}
    values = {"data": {"name": "folder"}, "train": {"steps": 1, "ways": 3}, "method": method}
    if "inner" in method:
        inner_name = method.pop("inner")
        values["inner"] = {"name": inner_name, **SMALL_OPTIONS.get(inner_name, {})}
    traits = Recipe.from_values(values).traits
    backbone = {"name": "conv4-maps" if traits.on_maps else "conv4", "width": 16}
    if traits.cotrains:
        backbone = {"name": "resnet12", "width": 4}
    recipe = Recipe.from_values({**values, "backbone": backbone})
    return build_learner(
        recipe, LearnerInputs(Preprocessing(24, (0,), (1,)), 12, 12, attributes=16)
    )


def train_until_converged(learner, learning_rate):
    accuracies = [0.0]

    def validate_learner():
        scores = evaluate(learner, replace(SAMPLER, seed=1), 16, "cpu")
        accuracies.append(scores.accuracy)
        return scores

    def has_converged():
        return accuracies[-1] >= TARGET_ACCURACY

    schedule = Schedule(
        steps=200, tasks=2, learning_rate=learning_rate, precision="float32", validate_every=20
    )
    train(learner, SAMPLER, schedule, validate_learner, device="cpu", stop=has_converged)


def train_mann_on_features(learner):
    """Pretrain and freeze the backbone, because MANN needs thousands of sequences."""
    train_until_converged(Embedded(learner.backbone, ProtoNet()), 1e-2)
    features = DATA.encode_inputs(learner.backbone, torch.device("cpu"))
    sampler = EpisodeSampler(features, ways=3, shots=1, queries=4, imbalance=1)
    schedule = Schedule(
        steps=400, tasks=32, learning_rate=1e-2, decay_at=(0.7, 0.85), precision="float32"
    )
    train(learner.head, sampler, schedule, device="cpu")


@cache
def get_converged_learner(name):
    """Train method `name` to convergence, once per process. Callers must not modify the result."""
    torch.manual_seed(0)
    learner = build_method(name)
    if name == "mann":
        train_mann_on_features(learner)
    else:
        train_until_converged(learner, 1e-2 if name.startswith(HIGH_RATE_METHODS) else 3e-3)
    return learner.eval()
