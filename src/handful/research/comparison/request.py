"""The options of an evaluation, and the episodes and methods that they select for a run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from handful.registry import DATASETS, DEFAULT_METHOD, MethodChoice
from handful.research.experiments.batch_sources import EpisodeProtocol
from handful.research.experiments.run import Run
from handful.utils.errors import require

# The method name that denotes the method that a run was trained with.
RUN_METHOD_ALIAS = "own"


@dataclass(frozen=True)
class EvaluationRequest:
    """The target, methods and episode options of an evaluation.

    Attributes:
        target: A run directory, a directory of classes or a feature file.
        methods: Method specifications. None and the name `own` denote the run's method.
        episode_options: The `EpisodeProtocol` fields that the caller set explicitly.
        data_directory: Overrides the run's data directory.
        shots: The shot counts to evaluate in turn; overrides the one in `episode_options`.
        dataset: The data set in `data_directory`, for cross-domain evaluation of a run.
    """

    target: Path
    methods: Sequence[str | None]
    episode_options: dict[str, Any]
    data_directory: Path | None = None
    split: str = "test"
    generalised: bool = False
    encoder: str | None = None
    device: str = "auto"
    precision: str = "auto"
    use_cache: bool = True
    shots: Sequence[int] = ()
    dataset: str | None = None

    def parse_methods(self, run: Run | None) -> list[MethodChoice]:
        """Parse `methods`, resolving `own` to the method of `run`, or to the default method."""
        default_name = run.recipe.method.name if run else DEFAULT_METHOD
        choices = []
        for method in self.methods:
            name, separator, options = (method or default_name).strip().partition(":")
            if name == RUN_METHOD_ALIAS:
                name = default_name
            choices.append(MethodChoice.from_string(name + separator + options))
        return choices

    def open_run(self) -> Run:
        """Open `target` as a run, raising SettingError if an option does not apply to it."""
        run = Run.open(self.target).with_data_directory(self.data_directory)
        self.require_no_encoder()
        if self.dataset:
            self._check_cross_domain_options(run, self.dataset)
        require(
            len(self.shots) < 2 or not run.recipe.traits.from_attributes,
            "A zero-shot run has no examples, so it takes no `shots`.",
        )
        return run

    def require_no_encoder(self) -> None:
        """Raise SettingError if `encoder` is set; for targets that determine their features."""
        require(
            self.encoder is None,
            f"`encoder={self.encoder}` applies only when the target is a directory of classes.",
        )

    def has_fixed_shots(self, run: Run) -> bool:
        """Return True if `run` was trained on fixed shots of the evaluated classes."""
        return run.recipe.novel.shots > 0 and self.split != "train" and not self.dataset

    def build_protocols(self, run: Run | None = None) -> list[EpisodeProtocol]:
        """Build one protocol per shot count, taking unset options from `run`."""
        if not self.shots:
            return [self._build_protocol(self.episode_options, run)]
        return [
            self._build_protocol(self.episode_options | {"shots": shots}, run)
            for shots in dict.fromkeys(self.shots)
        ]

    def _check_cross_domain_options(self, run: Run, dataset_name: str) -> None:
        dataset = DATASETS[dataset_name].load()
        require(
            not (dataset.generated or dataset.has_precomputed_features),
            f"`dataset` takes images, and {dataset_name} has none.",
        )
        require(
            self.data_directory is not None,
            f"`dataset={dataset_name}` needs its directory as `data`.",
        )
        run.require_images()
        require(
            not run.recipe.traits.from_attributes,
            "A zero-shot run depends on the attributes of its data set, so it takes no `dataset`.",
        )
        require(
            not self.generalised,
            "The generalised test includes the run's training classes, so it takes no `dataset`.",
        )
        require(
            dataset.split is not None or self.split == "test",
            f"`dataset={dataset_name}` has no split, and all its classes are scored. Omit `split`.",
        )

    def _build_protocol(self, options: dict[str, Any], run: Run | None) -> EpisodeProtocol:
        if run is None:
            return EpisodeProtocol(**options)
        recipe = run.recipe
        if recipe.dataset.generated:
            set_names = {name for name, value in options.items() if value}
            require(
                set_names <= {"shots", "queries", "episodes", "seed"} and not self.generalised,
                "Generated tasks take only `shots`, `queries`, `episodes` and `seed`.",
            )
            defaults = {"shots": recipe.train.shots, "queries": recipe.train.queries}
            return EpisodeProtocol(**(defaults | options))
        if self.has_fixed_shots(run):
            fixed_options = {"shots": recipe.novel.shots, "draw": recipe.novel.draw}
            for name, value in fixed_options.items():
                require(
                    options.get(name, value) == value,
                    "This run was trained with fixed novel shots, and can be tested only on those: "
                    f"`{name}` must be {value}, not {options.get(name)}. For another value, train "
                    f"with the recipe key novel.{name}.",
                )
            options = options | fixed_options
        protocol = EpisodeProtocol(**options)
        if recipe.traits.fixed_ways and "ways" not in options:
            return replace(protocol, ways=recipe.train.ways)
        return protocol
