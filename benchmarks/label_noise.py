"""Recall and false-positive rate of label-issue detection, with random label noise.

Each dataset is scored with a probability threshold that was tuned on the other datasets.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.common import print_header, print_row
from benchmarks.field_datasets import create_subset_parser, load_field_datasets
from handful.classification.label_issues import find_label_issues
from handful.classification.near_duplicates import group_near_duplicates
from handful.classification.stage import StageFitter
from handful.core.head import TrainingSet
from handful.heads.kernel_ridge import KernelRidgeHead

# Per scenario: the example count, and the number of corrupted labels.
SCENARIOS = {"5 wrong of 150": (150, 5), "9 wrong of 100": (100, 9), "None wrong of 50": (50, 0)}
THRESHOLDS = (0.1, 0.125, 0.15, 0.175, 0.2, 0.25, 0.3)
MAX_FALSE_POSITIVE_RATE = 0.03
TASK_COUNT = 5


class DetectionRates(NamedTuple):
    """Recall and false-positive rate, with one value per entry of `THRESHOLDS`."""

    recall: np.ndarray
    false_positive_rate: np.ndarray


def measure_task(dataset, generator, example_count, error_count):
    examples = dataset.images.select_rows(
        generator.permutation(len(dataset.images))[:example_count]
    )
    class_count = len(examples.classes)
    ids = examples.class_indices.copy()
    ids[:error_count] += generator.integers(1, class_count, error_count)
    corrupted = set(examples.names[:error_count])
    examples = replace(examples, labels=examples.classes[ids % class_count]).sort_canonically()
    first_stage, *_, last_stage = (
        encoder_stage.weights for encoder_stage in dataset.encoder.stages
    )
    groups = group_near_duplicates(
        examples.features.concatenate_views(first_stage), examples.class_indices, examples.names
    )
    task = TrainingSet(examples.features, examples.class_indices, groups, last_stage)
    [stage], out_of_fold = StageFitter.from_head(KernelRidgeHead(), [last_stage]).fit(task)
    reported = [
        {
            issue.example
            for issue in find_label_issues(task, out_of_fold, stage, examples, threshold)
        }
        for threshold in THRESHOLDS
    ]
    return DetectionRates(
        np.array([len(names & corrupted) for names in reported]) / max(error_count, 1),
        np.array([len(names - corrupted) for names in reported]) / (len(examples) - error_count),
    )


def measure_dataset(dataset):
    generator = np.random.default_rng(0)
    return [
        DetectionRates(
            *np.mean([measure_task(dataset, generator, *counts) for _ in range(TASK_COUNT)], 0)
        )
        for counts in SCENARIOS.values()
    ]


def select_threshold_index(results):
    """Return the index of the lowest threshold within `MAX_FALSE_POSITIVE_RATE`."""
    rates = np.mean([rates.false_positive_rate for result in results for rates in result], 0)
    return min(int((rates > MAX_FALSE_POSITIVE_RATE).sum()), len(THRESHOLDS) - 1)


def main():
    options = create_subset_parser(__doc__).parse_args()
    datasets = load_field_datasets(options.data, "default", options.per_class, options.sets)
    results = {name: measure_dataset(dataset) for name, dataset in datasets.items()}
    print(f"Threshold from all sets: {THRESHOLDS[select_threshold_index(results.values())]}")
    print_header("Wrong / correct labels reported, %", "Threshold", *SCENARIOS)
    rows = []
    for name, result in results.items():
        index = select_threshold_index(results[other] for other in results if other != name)
        rows.append(100 * np.array(result)[..., index])
        print_row(
            name,
            THRESHOLDS[index],
            *(
                f"{recall:.0f} / {false_positive_rate:.1f}"
                for recall, false_positive_rate in rows[-1]
            ),
        )
    print_row(
        "Mean",
        "",
        *(
            f"{recall:.0f} / {false_positive_rate:.1f}"
            for recall, false_positive_rate in np.mean(rows, 0)
        ),
    )


if __name__ == "__main__":
    main()
