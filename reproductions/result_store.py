"""Result files: one JSON file per training run, with its recipe, training cost and scores."""

import base64
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from handful.registry import parse_assignment
from handful.research.evaluation.scores import MeanEstimate
from handful.research.recipes.loading import load_recipe
from handful.research.recipes.recipe import Recipe
from handful.utils.storage import read_json, read_manifest

RESULTS_DIRECTORY = Path(__file__).with_name("results")
FIGURES_DIRECTORY = Path(__file__).parents[1] / "docs" / "figures"
RESULT_FORMAT = "handful-result"
RESULT_VERSION = 1
# A multiple of the common query counts per episode, so that their accuracies are stored exactly.
_QUANTISATION_LEVELS = 60_000


class MissingResultError(Exception):
    """A score, step time or figure is not stored, or a section is not defined for this length."""


@dataclass(frozen=True)
class RunSpec:
    """A shipped recipe with overriding `settings`, such as "seed=1 train.shots=5".

    Attributes:
        pretraining_source: A run with identical pretraining, whose weights are reused.
    """

    name: str
    recipe: str
    settings: str = ""
    pretraining_source: "RunSpec | None" = None

    @classmethod
    def from_recipe(cls, recipe):
        return cls(recipe, recipe)

    @cached_property
    def overrides(self):
        return dict(map(parse_assignment, self.settings.split()))

    @cached_property
    def resolved_recipe(self):
        return load_recipe(self.recipe, self.overrides)

    @property
    def arguments(self):
        return f"{self.recipe} {self.settings}"

    def with_settings(self, name, settings):
        """Return a run with additional `settings` that reuses this run's pretraining."""
        return RunSpec(
            name, self.recipe, f"{self.settings} {settings}", self.pretraining_source or self
        )

    def matches_recipe(self, recipe):
        """Return True if `recipe` equals this run's recipe, ignoring the summary."""
        expected = self.resolved_recipe
        return recipe.model_copy(update={"summary": expected.summary}) == expected


@dataclass(frozen=True)
class StoredScore:
    """One evaluation of a run, or of several runs that differ only in their seed.

    Attributes:
        arguments: The options of `handful evaluate`.
        accuracies: Per-episode accuracies [runs, episodes]. Other measures are only in `metrics`.
    """

    spec: RunSpec
    arguments: str
    cost: dict
    accuracies: np.ndarray
    transductive: bool
    metrics: dict

    @classmethod
    def from_seeds(cls, scores):
        scores = list(scores)
        return replace(scores[0], accuracies=np.concatenate([score.accuracies for score in scores]))

    @property
    def estimate(self):
        return MeanEstimate.from_samples(self.accuracies.mean(0))


def add_length_prefix(name, full):
    """Return a run or figure name, with the prefix "full-" for full-length recipes."""
    return f"full-{name}" if full else name


def format_evaluate_arguments(method, options):
    """Return the command-line options that follow `handful evaluate RUN`."""
    values = {"method": method, **dict(sorted(options.items()))}
    return " ".join(
        f"--{name}" if value is True else f"--{name} {value}"
        for name, value in values.items()
        if value
    )


def encode_accuracies(accuracies):
    """Return per-episode `accuracies` as quantised, compressed, base64-encoded text."""
    levels = np.rint(np.multiply(accuracies, _QUANTISATION_LEVELS)).astype("<u2")
    return base64.b64encode(zlib.compress(levels.tobytes(), 9)).decode()


def decode_accuracies(text):
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<u2") / _QUANTISATION_LEVELS


class ResultStore:
    """Reads result files. Raises `MissingResultError` if one is absent or has another recipe.

    Attributes:
        accessed_scores: Every score returned so far, for the page's list of commands.
    """

    def __init__(self, directory):
        self.directory = directory
        self.accessed_scores = []

    def get_result_path(self, spec):
        return self.directory / f"{spec.name}.json"

    def read_record(self, spec):
        path = self.get_result_path(spec)
        if path.exists():
            record = read_manifest(path, RESULT_FORMAT, RESULT_VERSION)
            if spec.matches_recipe(Recipe.from_values(record["recipe"])):
                return record
        raise MissingResultError(spec.name)

    def get_scores(self, spec, methods, **options):
        """Return one score per method, for the `handful evaluate` `options`.

        A method of None selects the method that the run was trained with.
        """
        record = self.read_record(spec)
        scores = []
        for method in methods:
            arguments = format_evaluate_arguments(method, options)
            stored = record["scores"].get(arguments)
            if not stored:
                raise MissingResultError(f"{spec.name} {arguments}")
            score = StoredScore(
                spec,
                arguments,
                record["cost"],
                accuracies=decode_accuracies(stored["per_episode"])[None],
                transductive=stored["transductive"],
                metrics=stored["metrics"],
            )
            scores.append(score)
        self.accessed_scores += scores
        return scores

    def get_score(self, spec, method=None, **options):
        return self.get_scores(spec, [method], **options)[0]

    @property
    def step_times_path(self):
        return self.directory / "step-times" / "leaderboard.json"

    def get_step_times(self, specs):
        """Return the CPU seconds per step of each run, by phase ("pretrain" and "train").

        Step times are comparable only if measured together, so the file must match `specs` exactly.
        """
        stored = read_json(self.step_times_path) if self.step_times_path.exists() else {}
        if stored.keys() != {spec.arguments for spec in specs}:
            raise MissingResultError(self.step_times_path)
        return [stored[spec.arguments] for spec in specs]

    def embed_figure(self, name, *specs, file_stem=None):
        """Return a Markdown image of the `handful plot` figure `name`."""
        file_name = f"{file_stem or name}.png"
        if not (FIGURES_DIRECTORY / file_name).exists():
            raise MissingResultError(file_name)
        return f"![The output of handful plot {name}](../{FIGURES_DIRECTORY.name}/{file_name})"
