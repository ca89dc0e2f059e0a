"""Construction of an untrained learner from a recipe."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from handful.data.images.preprocessing import Preprocessing
from handful.registry import BACKBONES, METHODS
from handful.research.episodes.learner import Embedded, Learner, reject_unused_options
from handful.research.episodes.modes import use_evaluation_mode
from handful.research.episodes.options import validate_options
from handful.research.recipes.recipe import Component, Recipe
from handful.research.reinforcement.policy_maml import PolicyMaml
from handful.research.reinforcement.rollouts import GaussianPolicy
from handful.utils.errors import SettingError, require

_FEATURE_MAP_BACKBONES = (
    "conv4-maps or conv4-spatial; or resnet12-wide with backbone.output=maps, or timm with "
    "backbone.maps=true"
)


@dataclass(frozen=True)
class LearnerInputs:
    """The constructor arguments of a learner that depend on the data. Stored in run manifests.

    Attributes:
        preprocessing: None if the inputs are vectors (frozen features or synthetic tasks).
        classes: Number of classes used in training.
        base_classes: Number of leading classes that are trained on all their images.
        features: Length of an input vector, if `preprocessing` is None.
        attributes: Number of attributes per class, for zero-shot methods.
        attribute_names: Column names of the attribute table, if it had a header.
    """

    preprocessing: Preprocessing | None
    classes: int = 0
    base_classes: int = 0
    features: int = 0
    attributes: int = 0
    attribute_names: tuple[str, ...] = ()


def build_learner(
    recipe: Recipe, inputs: LearnerInputs, overrides: Mapping[str, Any] | None = None
) -> Any:
    """Build the `Learner` of `recipe`, or a `PolicyMaml` for the navigation task.

    A method's positional parameters are injected by name: `backbone`, `shape` (of one image's
    features), `input_shape`, `ways`, `classes`, `base_classes`, `attributes` or `inner`. A method
    that takes neither a backbone nor an inner learner is wrapped in `Embedded`.

    Args:
        overrides: None for a learner that is about to be trained. Otherwise the learner will load a
            run's weights, and these method options (possibly none) replace those of the recipe.
    """
    restoring = overrides is not None
    overrides = dict(overrides or {})
    preprocessing = inputs.preprocessing
    shape = preprocessing.channels_first if preprocessing else (inputs.features,)
    available_arguments = {**vars(inputs), "input_shape": shape, "shape": shape, "backbone": None}
    available_arguments["ways"] = 1 if recipe.dataset.generated else recipe.train.ways
    if preprocessing or recipe.dataset.generated:
        backbone = _build_backbone(recipe.backbone, preprocessing, shape[0], restoring)
        available_arguments.update(backbone=backbone, shape=infer_feature_shape(backbone, shape))
        expected_backbone = (
            _FEATURE_MAP_BACKBONES
            if recipe.traits.on_maps
            else "one that outputs vectors, such as conv4"
        )
        require(
            (len(available_arguments["shape"]) == 3) == recipe.traits.on_maps,
            f"For {recipe.classifier.name}, backbone.name must be {expected_backbone}.",
        )
    if recipe.is_navigation:
        return _build_policy(recipe, available_arguments, overrides)
    if recipe.inner:  # An option goes to the inner learner unless the outer one has it.
        inner_overrides = {
            name: overrides.pop(name)
            for name in list(overrides)
            if name not in recipe.method.options
        }
        available_arguments.update(
            inner=_build_method(recipe.inner, available_arguments, inner_overrides), backbone=None
        )
    return _build_method(recipe.method, available_arguments, overrides)


def _build_backbone(
    component: Component, preprocessing: Preprocessing | None, channels: int, restoring: bool
) -> nn.Module:
    """Build a backbone. Its first argument is `channels`, or `preprocessing` if so named."""
    backbone_class = BACKBONES[component.name].load()
    first_parameter, *other_parameters = inspect.signature(backbone_class).parameters
    extra_arguments = {"restoring": restoring} if "restoring" in other_parameters else {}
    return backbone_class(
        preprocessing if first_parameter == "preprocessing" else channels,
        **extra_arguments,
        **component.options,
    )


def _build_method(
    component: Component, available_arguments: dict[str, Any], overrides: dict[str, Any]
) -> Learner[Any]:
    method = METHODS[component.name].load()
    options = validate_options(method, component.options | overrides, "method.")
    reject_unused_options(method, options, overrides)
    parameters = inspect.signature(method).parameters.values()
    arguments = {
        parameter.name: available_arguments[parameter.name]
        for parameter in parameters
        if parameter.name not in options
    }
    learner = method(**arguments, **options)
    if "backbone" in arguments or available_arguments["backbone"] is None:
        return learner
    return Embedded(available_arguments["backbone"], learner)


def _build_policy(
    recipe: Recipe, available_arguments: dict[str, Any], overrides: dict[str, Any]
) -> PolicyMaml:
    inner: Any = _build_method(recipe.method, available_arguments, overrides)
    return PolicyMaml(
        GaussianPolicy(available_arguments["backbone"], available_arguments["shape"][0]),
        recipe.policy,
        rate=inner.rate,
        steps=inner.steps,
        test_steps=inner.test_steps,
        shots=recipe.train.shots,
        queries=recipe.train.queries,
        second_order=inner.second_order,
    )


def infer_feature_shape(backbone: nn.Module, input_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the `backbone` output for one input, by running a forward pass."""
    try:
        with use_evaluation_mode(backbone):
            return tuple(backbone(torch.zeros(1, *input_shape)).shape[1:])
    except RuntimeError as error:
        raise SettingError(
            f"data.size = {input_shape[-1]} is too small for this backbone."
        ) from error
    except AssertionError as error:  # timm models assert their input size.
        raise SettingError(
            f"data.size = {input_shape[-1]} is not supported by this backbone: {error}"
        ) from error
