"""Leave-one-dataset-out tuning of the novelty threshold's constants."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from benchmarks.common import print_header, print_row
from benchmarks.field_datasets import create_subset_parser, load_field_datasets
from handful.classification.cross_validation import cross_validate, generate_folds
from handful.classification.near_duplicates import group_near_duplicates
from handful.classification.novelty import compute_logits_and_novelty
from handful.classification.novelty_threshold import RULE, ThresholdEstimator, ThresholdRule
from handful.classification.stage import StageFitter
from handful.core.examples import EncodedExamples
from handful.core.head import TrainingSet
from handful.encoders.features import ImageFeatures
from handful.encoders.presets import PRESET_STAGES
from handful.heads.kernel_ridge import KernelRidgeHead

# The slopes are fitted on the stages of `fast` and `balanced` too.
STAGE_WEIGHTS = [
    stage.weights for name in ("fast.v2", "default.v2") for stage in PRESET_STAGES[name]
]
DEFAULT_STAGE_INDEX = len(STAGE_WEIGHTS) - 1
MAX_DEFAULTS = (0.94, 0.96, 0.98, 1.0)
OUTLIER_MARGINS = (0.1, 0.15, 0.2, 0.25)
OFFSETS = (0.06, 0.08, 0.1, 0.12, 0.14)
# In-distribution images are far more common, so a false positive costs more than a miss.
FALSE_POSITIVE_COST = 4
CORRECTION_COUNT = 10


class Scenario(NamedTuple):
    """A task shape: `shots` examples per class, or `CORRECTION_COUNT` in total if it is None.

    Atypical examples are images of other datasets, with the label of a random class.
    """

    shots: int | None
    class_count: int
    atypical_count: int
    task_count: int


SCENARIOS = {
    "One example of ten classes": Scenario(1, 10, 0, 16),
    "One example of three classes": Scenario(1, 3, 0, 8),
    "Five examples of four classes": Scenario(5, 4, 0, 4),
    "The same, and two atypical ones": Scenario(5, 4, 2, 4),
    "Ten corrections": Scenario(None, 10, 0, 4),
    "Ten corrections, two atypical": Scenario(None, 10, 2, 8),
}


class ThresholdTrial(NamedTuple):
    scenario: str
    stage_index: int
    estimator: ThresholdEstimator
    known_novelty: np.ndarray
    foreign_novelty: np.ndarray

    def compute_flagged_fractions(self, rule):
        threshold = self.estimator.compute_threshold(rule)
        return (self.known_novelty > threshold).mean(), (self.foreign_novelty > threshold).mean()


def sample_features(datasets, count, generator):
    samples = [
        dataset.images.features[generator.permutation(len(dataset.images))[:count]]
        for dataset in datasets
    ]
    return ImageFeatures.concatenate(samples)


def sample_task(dataset, other_datasets, scenario, generator):
    """Return examples, in-distribution features, and features of datasets without an example."""
    if scenario.shots:
        rows, known = dataset.sample_task(
            generator, scenario.shots, scenario.class_count, queries=10
        )
    else:
        pool = np.flatnonzero(
            np.isin(dataset.images.class_indices, dataset.sample_classes(generator))
        )
        rows = generator.permutation(pool)[: CORRECTION_COUNT - scenario.atypical_count]
        known = generator.permutation(
            dataset.find_query_rows(dataset.images.class_indices[rows], rows)
        )[:80]
    examples = dataset.images.select_rows(rows)
    count = scenario.atypical_count
    other_datasets = [other_datasets[index] for index in generator.permutation(len(other_datasets))]
    if count:
        features = sample_features(other_datasets[:count], 1, generator)
        labels = generator.choice(examples.classes, count)
        atypical = EncodedExamples(features, labels, ["atypical"] * count, [""] * count)
        examples = examples.merge_examples(atypical)
    foreign = sample_features(other_datasets[count:], 10, generator)
    return examples.sort_canonically(), dataset.images.features[known], foreign


def run_trials(dataset, other_datasets):
    generator = np.random.default_rng(0)
    head = KernelRidgeHead()
    for name, scenario in SCENARIOS.items():
        for _ in range(scenario.task_count):
            examples, known, foreign = sample_task(dataset, other_datasets, scenario, generator)
            vectors = examples.features.concatenate_views(STAGE_WEIGHTS[1])
            groups = group_near_duplicates(vectors, examples.class_indices, examples.names)
            task = TrainingSet(examples.features, examples.class_indices, groups, STAGE_WEIGHTS[-1])
            scores = cross_validate(
                task,
                generate_folds(task),
                StageFitter.from_head(head, STAGE_WEIGHTS).score_fold,
                len(STAGE_WEIGHTS),
            )
            for index, reference in enumerate(head.fit_blends(task, STAGE_WEIGHTS, np.float32)):
                estimator = ThresholdEstimator.from_fit(
                    task, scores[index], reference, STAGE_WEIGHTS[index]
                )
                novelties = (
                    compute_logits_and_novelty(np, reference, queries.views)[1][:, 0]
                    for queries in (known, foreign)
                )
                yield ThresholdTrial(name, index, estimator, *novelties)


def select_rule(rules, trials):
    trials = [trial for trial in trials if trial.stage_index == DEFAULT_STAGE_INDEX]

    def compute_loss(rule):
        known, foreign = np.mean([trial.compute_flagged_fractions(rule) for trial in trials], 0)
        return FALSE_POSITIVE_COST * known - foreign

    return min(rules, key=compute_loss)


def fit_rule(trials):
    """Fit the slopes to the one-shot tasks' 95th percentiles, and the rest by grid search."""
    one_shot = [trial for trial in trials if SCENARIOS[trial.scenario].shots == 1]
    terms = [
        [1, trial.estimator.mean_similarity, math.log(trial.estimator.training_set.ways)]
        for trial in one_shot
    ]
    percentiles = [np.quantile(trial.known_novelty, 0.95) for trial in one_shot]
    intercept, *slopes = np.linalg.lstsq(terms, percentiles)[0].round(3).tolist()
    candidates = [
        ThresholdRule(round(intercept + offset, 3), *slopes, max_default, math.inf)
        for offset, max_default in itertools.product(OFFSETS, MAX_DEFAULTS)
    ]
    rule = select_rule(candidates, one_shot)
    return select_rule([rule._replace(outlier_margin=margin) for margin in OUTLIER_MARGINS], trials)


def print_results(title, trials, rules, stage_index=DEFAULT_STAGE_INDEX):
    print_header(f"{title}: known / foreign images flagged, %", *SCENARIOS)
    rows = {}
    for name, dataset_trials in trials.items():
        fractions = defaultdict(list)
        for trial in dataset_trials:
            if trial.stage_index == stage_index:
                fractions[trial.scenario].append(trial.compute_flagged_fractions(rules[name]))
        rows[name] = [100 * np.mean(fractions[scenario], 0) for scenario in SCENARIOS]
    for name, row in (rows | {"Mean": np.mean(list(rows.values()), 0)}).items():
        print_row(name, *(f"{known:.1f} / {foreign:.0f}" for known, foreign in row))


def main():
    options = create_subset_parser(__doc__).parse_args()
    datasets = load_field_datasets(options.data, "default", options.per_class, options.sets)
    trials = {
        name: list(
            run_trials(dataset, [other for other in datasets.values() if other is not dataset])
        )
        for name, dataset in datasets.items()
    }
    rules = {
        held_out_name: fit_rule(
            [trial for name in datasets if name != held_out_name for trial in trials[name]]
        )
        for held_out_name in ("None", *datasets)
    }
    print_header("Left out", *ThresholdRule._fields)
    for name, rule in {"As shipped": RULE, **rules}.items():
        print_row(name, *rule)
    print_results("Constants fitted without the set", trials, rules)
    print_results("As shipped", trials, dict.fromkeys(trials, RULE))
    without_exclusion = RULE._replace(outlier_margin=math.inf)
    print_results("Atypical examples included", trials, dict.fromkeys(trials, without_exclusion))


if __name__ == "__main__":
    main()
