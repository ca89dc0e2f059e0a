"""No option or key is silently ignored."""

import inspect
from dataclasses import replace

import pytest
import torch
from research_helpers import make_gaussian_clusters

from handful import EpisodeSampler, Matching, ProtoNet, Run, Team, Tim
from handful.registry import METHODS
from handful.research.recipes.loading import load_recipe
from handful.research.recipes.unused import find_unused_keys
from handful.utils.errors import SettingError


@pytest.mark.parametrize(
    ("key", "value", "switch"),
    [
        ("mixing.start", 3, {"mixing.enabled": True}),
        ("train.freeze", ["backbone"], {"train.freeze_for": 0.5}),
        ("pretrain.batch", 8, {"pretrain.steps": 5}),
        ("novel.draw", 1, {"novel.shots": 1}),
        ("method.soft_k_means", 1, {"semi.unlabelled": 5}),
    ],
)
def test_key_is_unused_unless_switch_is_enabled(key, value, switch):
    disabled, enabled = (
        load_recipe("protonet-folder", {key: value} | extra) for extra in ({}, switch)
    )
    assert next(iter(switch)) in find_unused_keys(disabled, [key, "seed"])[key]
    assert find_unused_keys(enabled, [key, *switch]) == {}


def test_train_warns_about_unused_key(train):
    changes = {"method.name": "team", "method.metric": False, "method.neighbours": 2}
    outcome = train(changes=changes)
    assert outcome.status == 0
    assert "method.neighbours has no effect" in outcome.err


def test_run_load_rejects_unused_option(train, tmp_path):
    train(changes={"method.name": "team", "method.metric": False, "method.neighbours": 2})
    run = Run.open(tmp_path / "run")
    run.load(bisim=False, alpha=run.recipe.method.options["alpha"])
    run.load(metric=True, neighbours=4)
    with pytest.raises(SettingError, match="'neighbours' would do nothing: it needs metric=true"):
        run.load(neighbours=4)


@pytest.mark.parametrize("name", METHODS)
def test_switches_refer_to_constructor_parameters(name):
    method = METHODS[name].load()
    referenced_options = {*method.switches, *(switch for switch, _ in method.switches.values())}
    assert referenced_options <= inspect.signature(method).parameters.keys()


@pytest.mark.parametrize(
    "learner",
    [
        *(ProtoNet(soft_k_means=steps) for steps in (0, 1)),
        *(method(metric=metric) for method in (Team, Matching) for metric in (False, True)),
        Tim(),
    ],
)
def test_uses_unlabelled_trait_matches_dependence_on_pool(learner):
    episode = EpisodeSampler(make_gaussian_clusters()).sample(range(2))
    with_pool = replace(episode.support, pool=episode.queries[:, ::3] + 0.1)
    logits_without_pool, logits_with_pool = (
        learner.predict(learner.adapt(support), episode.queries)
        for support in (episode.support, with_pool)
    )
    assert torch.equal(logits_without_pool, logits_with_pool) != learner.traits.uses_unlabelled
