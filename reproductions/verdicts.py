"""Significance of accuracy differences, and verdicts on the papers' claims."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from handful.research.evaluation.scores import MeanEstimate

# The 95% interval of the accuracy difference between two seeds, measured on TEAM's ablation.
# It replaces the interval over seeds in single-seed comparisons.
SINGLE_SEED_MARGIN = 0.01
# An accuracy is reproduced if it is at most this many percentage points below the paper's.
TOLERANCE_POINTS = 1.0


class PairedDifference(NamedTuple):
    """The accuracy difference between two scores on the same episodes.

    Attributes:
        margin: The larger of the 95% interval half-widths over episodes and over seeds.
    """

    mean: float
    margin: float

    @classmethod
    def from_scores(cls, score, baseline):
        differences = score.accuracies - baseline.accuracies
        mean, episode_margin = MeanEstimate.from_samples(differences.mean(0))
        seed_count = len(differences)
        seed_margin = SINGLE_SEED_MARGIN
        if seed_count > 1:
            seed_margin = stats.t.ppf(0.975, seed_count - 1) * stats.sem(differences.mean(1))
        return cls(mean, max(episode_margin, seed_margin))

    @property
    def sign(self):
        """The sign of `mean`, or 0 if the difference is not significant."""
        return int(np.sign(self.mean)) if abs(self.mean) > self.margin else 0

    def __str__(self):
        label = {1: "**better**", 0: "not significant", -1: "**worse**"}[self.sign]
        return f"{100 * self.mean:+.2f}, {label}"


class Claim(NamedTuple):
    """A row of the overview table."""

    text: str
    measured: str
    published: str
    verdict: str


def assess_scores(text, scores, published):
    """Compare `scores` with the `published` accuracies in percent."""
    return assess_percentages(text, [100 * score.estimate.mean for score in scores], published)


def assess_percentages(text, measured, published):
    gap = max(expected - actual for actual, expected in zip(measured, published, strict=True))
    verdict = "Reproduced" if gap <= TOLERANCE_POINTS else f"Up to {gap:.1f} points lower"
    return Claim(text, _format_numbers(measured, ".1f"), _format_numbers(published, ""), verdict)


def assess_gain(text, differences, published):
    """Return a claim whose verdict depends only on `differences`; `published` is display text."""
    signs = {difference.sign for difference in differences}
    verdict = "No significant gain"
    if 1 in signs:
        verdict = "Reproduced" if signs == {1} else "Partly reproduced"
    elif -1 in signs:
        verdict = "Not reproduced: a loss"
    gains = [100 * difference.mean for difference in differences]
    return Claim(text, _format_numbers(gains, "+.1f"), published, verdict)


def _format_numbers(numbers, format_spec):
    return " / ".join(format(number, format_spec) for number in numbers)
