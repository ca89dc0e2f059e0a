"""A table of paired scores: one row per method and recipe, one column per shot count."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from handful.core.evaluation_result import EvaluationResult
from handful.research.evaluation.scores import MeanEstimate, compute_seed_margin, compute_seed_std
from handful.research.reporting.row_names import BackboneLabel


@dataclass(frozen=True)
class ComparisonRow:
    """The scores of one method on the runs of one recipe.

    Attributes:
        results: One result per shot count, averaged over the runs episode by episode.
        per_seed: For each shot count, the mean score of each run.
        runs, seeds: The run directories and their seeds; empty if no run produced the features.
        settings: The settings that differ from those of another row of the same method.
        notes: Caveats that affect a comparison with other rows.
        has_class_overlap: Training or validation included classes of the evaluation data set.
    """

    name: str
    backbone: BackboneLabel
    results: tuple[EvaluationResult, ...]
    per_seed: tuple[tuple[float, ...], ...]
    trained_on: str | None = None
    runs: tuple[Path, ...] = ()
    seeds: tuple[int, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    has_class_overlap: bool = False

    @property
    def transductive(self) -> bool:
        """True if a query's prediction depends on the other queries."""
        return self.results[0].transductive

    def compute_seed_std(self, column: int) -> float | None:
        """Return the standard deviation of the score between seeds, or None for one seed."""
        return compute_seed_std(self.per_seed[column])

    def compute_paired_difference(self, other: "ComparisonRow", column: int) -> MeanEstimate:
        """Return this row's score minus that of `other`, with its 95% interval over episodes."""
        differences = np.subtract(
            self.results[column].per_episode, other.results[column].per_episode
        )
        return MeanEstimate.from_samples(differences)

    def differs_significantly(self, other: "ComparisonRow", column: int) -> bool | None:
        """Return whether the difference from `other` is significant over episodes and seeds.

        Return None if it is significant over episodes, but the rows are different runs with one
        seed each, so that the variance between seeds is unknown.
        """
        difference = self.compute_paired_difference(other, column)
        margin = compute_seed_margin(self.per_seed[column], other.per_seed[column])
        if abs(difference.mean) <= max(difference.ci95, margin or 0):
            return False
        return None if margin is None and self.runs != other.runs else True


@dataclass(frozen=True)
class ScoreTable:
    """Rows of paired scores. Paired differences are relative to the first row.

    Attributes:
        tested_on: The name of the evaluation data set, directory or file.
        split: The evaluated split; None if all classes were evaluated.
        generalised: The training classes were candidates too.
    """

    rows: tuple[ComparisonRow, ...]
    tested_on: str
    split: str | None = None
    generalised: bool = False

    @property
    def columns(self) -> range:
        """The column indices, one per shot count."""
        return range(len(self.rows[0].results))

    def find_best_rows(self, column: int) -> list[ComparisonRow]:
        """Return the best inductive and transductive rows, and those not significantly worse.

        Rows with class overlap are excluded, and so is a group with only one row.
        """
        sign = -1 if self.rows[0].results[0].measure == "squared_error" else 1
        eligible_rows = [row for row in self.rows if not row.has_class_overlap]
        best_rows = []
        for transductive in (False, True):
            group = [row for row in eligible_rows if row.transductive == transductive]
            if len(group) > 1:
                best = max(group, key=lambda row: sign * row.results[column].mean)
                best_rows += [
                    row for row in group if row.differs_significantly(best, column) is False
                ]
        return best_rows

    def as_json(self, *, per_episode: bool = False) -> list[dict[str, Any]]:
        """Return the objects that `evaluate --json` prints: one per shot count and row."""
        return [
            self._serialize_cell(row, column, per_episode)
            for column in self.columns
            for row in self.rows
        ]

    def _serialize_cell(self, row: ComparisonRow, column: int, per_episode: bool) -> dict[str, Any]:
        fields = row.results[column].to_json_dict(per_episode=per_episode)
        if row is not self.rows[0]:
            fields["metrics"]["difference_clear"] = row.differs_significantly(self.rows[0], column)
        return fields | {
            "name": row.name,
            "backbone": row.backbone.name,
            "pretrained": row.backbone.pretrained,
            "trained_on": row.trained_on,
            "tested_on": self.tested_on,
            "runs": [str(directory) for directory in row.runs],
            "seeds": list(row.seeds),
            "per_seed": list(row.per_seed[column]),
            "seed_sd": row.compute_seed_std(column),
            "settings": row.settings,
            "notes": list(row.notes),
        }
