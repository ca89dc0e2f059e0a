"""The recipe schema: all settings of a training run."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from handful.encoders.presets import get_versioned_name
from handful.registry import BACKBONES, DATASETS, METHODS, Catalog
from handful.research.datasets.definitions import Dataset
from handful.research.episodes.learner import Traits
from handful.research.episodes.options import Settings, validate_options, validate_settings
from handful.research.reinforcement.policy_maml import PolicySettings
from handful.research.training.schedule import Schedule, UnitInterval, flatten_toml_table
from handful.utils.errors import InputError, require

AtLeastTwo = Annotated[int, Field(ge=2)]

_DISCRIMINATORS = ("relation", "maml", "fomaml")
_METHODS_BY_SYNTHETIC_TASK = {
    "sinusoid": ("maml", "fomaml", "reptile", "meta-lstm", "anil", "meta-sgd"),
    "navigation": ("maml", "fomaml"),
}


class Component(Settings):
    """A method or backbone: its registry `name`, with all other keys as constructor options."""

    model_config = ConfigDict(extra="allow")
    name: str

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def resolve_options(self, catalog: Catalog, section: str = "") -> "Component":
        """Validate the options and add the defaults, so that later releases cannot change them."""
        prefix = f"{section or catalog.kind}."
        options = validate_options(catalog[self.name].load(), self.options, prefix)
        return Component(name=self.name, **options)


class DataSettings(Settings):
    name: str
    size: Annotated[int, Field(ge=8, le=1024)] | None = None
    split: str | None = None
    shift: NonNegativeInt = 0
    flip: bool = False
    plain_queries: bool = False
    holdout: NonNegativeInt = 0
    encoder: Annotated[str, AfterValidator(get_versioned_name)] = "dinov2-small"
    attributes: str | None = None
    train_on_val: bool = False
    oracle: bool = False


class TrainSettings(Schedule):
    ways: AtLeastTwo = 5
    shots: PositiveInt = 1
    queries: PositiveInt = 15


class ValidationSettings(Settings):
    ways: AtLeastTwo = 5
    shots: PositiveInt | None = None
    queries: PositiveInt | None = None
    unlabelled: PositiveInt | None = None
    episodes: AtLeastTwo = 1000


class PretrainSettings(Settings):
    ratio: NonNegativeFloat = 0.0
    steps: NonNegativeInt | None = None
    batch: AtLeastTwo = 128
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    decay_at: tuple[UnitInterval, ...] = (0.6, 0.85)


class MixingSettings(Settings):
    enabled: bool = False
    start: NonNegativeInt = 5000
    on: PositiveInt = 4
    off: NonNegativeInt = 1
    queries: bool = True


class SemiSupervisedSettings(Settings):
    unlabelled: NonNegativeInt = 0
    labelled_share: Annotated[float, Field(gt=0, lt=1)] = 0.4
    partition: NonNegativeInt = 0
    unlabelled_classes: Annotated[float, Field(ge=0, lt=1)] = 0.0


class NovelClassSettings(Settings):
    shots: NonNegativeInt = 0
    draw: NonNegativeInt = 0
    shift: NonNegativeInt = 0
    flip: bool = False


class CoTrainingSettings(Settings):
    enabled: bool = False
    batch: AtLeastTwo = 64


class Recipe(Settings):
    """The validated settings of a training run. docs/reference/recipes.md describes each key."""

    summary: str = ""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    data: DataSettings
    backbone: Component = Component(name="conv4")
    method: Component
    inner: Component | None = None
    pretrain: PretrainSettings = PretrainSettings()
    train: TrainSettings
    mixing: MixingSettings = MixingSettings()
    semi: SemiSupervisedSettings = SemiSupervisedSettings()
    novel: NovelClassSettings = NovelClassSettings()
    cotraining: CoTrainingSettings = CoTrainingSettings()
    policy: PolicySettings = PolicySettings()
    validation: ValidationSettings = ValidationSettings()

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "Recipe":
        """Validate nested `values`, and resolve the default options of all components."""
        recipe = validate_settings(cls, values)
        if METHODS[recipe.method.name].load().traits.wraps and recipe.inner is None:
            recipe = recipe.model_copy(update={"inner": Component(name="relation")})
        _check_combinations(recipe)
        resolved = {
            "backbone": recipe.backbone.resolve_options(BACKBONES),
            "method": recipe.method.resolve_options(METHODS),
            "inner": recipe.inner.resolve_options(METHODS, "inner") if recipe.inner else None,
        }
        return recipe.model_copy(update=resolved)

    @classmethod
    def from_run(cls, values: Mapping[str, Any], run_directory: str | Path) -> "Recipe":
        """Validate a run's stored `values`, explaining any name that is not registered."""
        sections = {"method": METHODS, "backbone": BACKBONES, "data": DATASETS}
        for section, catalog in sections.items():
            if (name := values[section]["name"]) not in catalog:
                raise InputError(
                    f"{run_directory} was trained with the {catalog.kind} '{name}', which is not "
                    "one of handful's. Use the script that registers it: end that script with "
                    "handful.main(), and run `python SCRIPT` in place of `handful`. If no script "
                    "of yours does, the run is from a later release: upgrade handful."
                )
        return cls.from_values(values)

    def to_flat_dict(self) -> dict[str, Any]:
        """Return all values by dotted key, such as `train.steps`."""
        flat_values = {}
        for name, value in self.model_dump(mode="json").items():
            if isinstance(value, dict) and value:
                flat_values.update({f"{name}.{key}": entry for key, entry in value.items()})
            else:
                flat_values[name] = value
        return flat_values

    def get_values(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return the values of the dotted `keys`, omitting keys that do not exist."""
        flat_values = self.to_flat_dict()
        flat_values |= flatten_toml_table(
            flat_values
        )  # Adds table entries, such as train.rate_factors.backbone.
        return {key: flat_values[key] for key in keys if key in flat_values}

    @property
    def dataset(self) -> Dataset:
        return DATASETS[self.data.name].load()

    @property
    def traits(self) -> Traits:
        """The class-level traits of `classifier`, which ignore its options."""
        return METHODS[self.classifier.name].load().traits

    @property
    def classifier(self) -> Component:
        """The component that classifies: `inner` if it is set, otherwise `method`."""
        return self.inner or self.method

    @property
    def is_navigation(self) -> bool:
        return self.data.name == "navigation"

    @property
    def pretraining_steps(self) -> int:
        if self.pretrain.steps is not None:
            return self.pretrain.steps
        return round(self.pretrain.ratio * self.train.steps)


def _check_combinations(recipe: Recipe) -> None:
    """Raise `SettingError` if individually valid settings of `recipe` are incompatible."""
    _check_method(recipe)
    _check_data(recipe)


def _check_method(recipe: Recipe) -> None:
    method = recipe.method.name
    inner = recipe.inner
    require(
        recipe.traits.cotrains or not recipe.cotraining.enabled,
        f"{method} does not co-train. Set cotraining.enabled=false.",
    )
    wraps = METHODS[method].load().traits.wraps
    require(wraps or not inner, f"{method} takes no inner learner. Remove the inner keys.")
    require(
        inner is None or inner.name in _DISCRIMINATORS,
        f"inner.name must be one of {', '.join(_DISCRIMINATORS)}.",
    )
    require(
        wraps or not recipe.semi.unlabelled_classes,
        f"{method} cannot learn from unlabelled tasks. Set semi.unlabelled_classes=0.",
    )
    if supported_methods := _METHODS_BY_SYNTHETIC_TASK.get(recipe.data.name):
        require(
            method in supported_methods,
            f"For {recipe.data.name}, method.name must be one of {', '.join(supported_methods)}.",
        )


def _check_data(recipe: Recipe) -> None:
    data = recipe.data
    semi = recipe.semi
    method = recipe.method.name
    is_zero_shot = recipe.traits.from_attributes
    is_synthetic = recipe.dataset.generated
    require(
        not ((semi.unlabelled or semi.unlabelled_classes) and recipe.novel.shots),
        "semi.unlabelled and novel.shots cannot be combined.",
    )
    require(
        not (data.train_on_val and recipe.train.validate_every),
        "data.train_on_val leaves nothing to validate on. Set train.validate_every=0.",
    )
    require(
        is_synthetic == (recipe.backbone.name == "mlp"),
        "backbone.name must be mlp for generated tasks, and must not be for images.",
    )
    require(not (is_synthetic and data.train_on_val), "Generated tasks have no validation classes.")
    require(data.name == "sinusoid" or not data.oracle, "data.oracle requires data.name=sinusoid.")
    require(
        is_zero_shot or not (recipe.dataset.has_precomputed_features or data.attributes),
        f"{method} is not zero-shot, so it cannot use attributes.",
    )
    image_settings = [recipe.pretraining_steps, recipe.mixing.enabled, data.shift, data.flip]
    require(
        not (is_zero_shot or is_synthetic)
        or not any([*image_settings, semi.unlabelled, recipe.novel.shots]),
        f"{data.name if is_synthetic else method} does not train on images, so it takes no "
        "augmentation, pretraining, semi or novel.",
    )
