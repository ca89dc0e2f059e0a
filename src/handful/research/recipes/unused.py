"""Detection of recipe keys that have no effect because their feature is disabled."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from handful.registry import METHODS
from handful.research.episodes.learner import find_unused_options
from handful.research.recipes.recipe import Recipe


def find_unused_keys(recipe: Recipe, keys: Iterable[str]) -> dict[str, str]:
    """Return the reason for each of `keys` that has no effect on training."""
    reasons = {
        pattern: reason
        for patterns, reason in _list_unused_patterns(recipe)
        for pattern in patterns
    }
    for section, component in {"method": recipe.method, "inner": recipe.inner}.items():
        if component:
            for name, reason in find_unused_options(
                METHODS[component.name].load(), component.options
            ).items():
                reasons[f"{section}.{name}"] = reason
    values = recipe.to_flat_dict()
    return {
        key: reason
        for key in keys
        for pattern, reason in reasons.items()
        if values.get(key) and fnmatchcase(key, pattern)  # Zero and false enable nothing.
    }


def _list_unused_patterns(recipe: Recipe) -> list[tuple[list[str], str]]:
    """Return (key patterns, reason) pairs for the keys that `recipe` ignores."""
    train = recipe.train
    semi = recipe.semi
    # Rows are (is satisfied, requirement, patterns of the keys that depend on it).
    requirements = [
        (recipe.mixing.enabled, "mixing.enabled=true", "mixing.*"),
        (
            recipe.cotraining.enabled,
            "cotraining.enabled=true",
            "cotraining.* method.separate_updates",
        ),
        (recipe.pretraining_steps, "pretrain.steps above 0", "pretrain.*"),
        (recipe.novel.shots, "novel.shots", "novel.*"),
        (semi.unlabelled, "semi.unlabelled", "semi.labelled_share semi.partition"),
        (semi.unlabelled, "semi.unlabelled", "validation.unlabelled method.soft_k_means"),
        (recipe.is_navigation, "data.name=navigation", "policy.*"),
        (recipe.traits.from_attributes, "a zero-shot method", "data.encoder"),
        (train.validate_every, "train.validate_every", "validation.* train.patience"),
        (train.decay_every or train.decay_at, "train.decay_every or train.decay_at", "train.decay"),
        (train.clip, "train.clip", "train.clip_each_part train.clip_each_tensor"),
        (train.weight_decay, "train.weight_decay", "train.weight_decay_*"),
        (train.freeze, "train.freeze", "train.freeze_for"),
        (train.freeze_for, "train.freeze_for", "train.freeze"),
        (train.optimiser != "sgd", "adam or rmsprop", "train.beta2"),
    ]
    # Rows are (applies, overriding key, overridden key).
    precedences = [
        (recipe.pretrain.steps is not None, "pretrain.steps", "pretrain.ratio"),
        (recipe.novel.shots, "novel.shots", "validation.shots"),
        (train.clip_each_tensor, "train.clip_each_tensor", "train.clip_each_part"),
        (recipe.traits.fixed_ways, "train.ways", "validation.ways"),
    ]
    disabled = [
        (patterns.split(), f"it needs {requirement}")
        for is_satisfied, requirement, patterns in requirements
        if not is_satisfied
    ]
    overridden = [
        ([key], f"{overriding_key} takes precedence")
        for applies, overriding_key, key in precedences
        if applies
    ]
    return disabled + overridden
