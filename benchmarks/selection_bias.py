"""Error of the accuracy estimate when examples are selected by active learning, and at random.

A simulated user labels batches of twelve, as on the page, and those labels count as correct. Each
dataset is scored with a correction exponent that was tuned on the other datasets.
"""

from unittest import mock

import numpy as np

from benchmarks.active_learning import BATCH_SIZE, POOL_FRACTION
from benchmarks.common import print_header, print_row
from benchmarks.field_datasets import create_subset_parser, load_field_datasets
from handful.classification import accuracy_estimation
from handful.labelling.suggesting import select_with_head

EXPONENTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
LABEL_COUNTS = (36, 60, 84, 120)
MAX_LABELLED_FRACTION = 0.7
RUN_COUNT = 3


def compute_errors(dataset, labelled, pool):
    """Return estimated minus true accuracy over `pool`, in points, for each of `EXPONENTS`."""
    result, correct = dataset.classify(dataset.fit(labelled), np.setdiff1d(pool, labelled))
    errors = []
    for exponent in EXPONENTS:
        with mock.patch.object(accuracy_estimation, "SELECTION_BIAS_EXPONENT", exponent):
            estimate = result.estimate_accuracy()
        errors.append(100 * (estimate.correct_count - correct.sum()) / len(pool))
    return errors


def measure_dataset(dataset):
    """Return errors [measurement, active or random, exponent]."""
    stage_weights = [stage.weights for stage in dataset.encoder.stages]
    errors = []
    for seed in range(RUN_COUNT):
        pool = np.random.default_rng(seed).permutation(len(dataset.images))
        pool = pool[: int(POOL_FRACTION * len(pool))]
        labelled = np.empty(0, np.intp)
        while len(labelled) + BATCH_SIZE <= min(
            LABEL_COUNTS[-1], MAX_LABELLED_FRACTION * len(pool)
        ):
            unlabelled = pool[~np.isin(pool, labelled)]
            examples = dataset.images.select_rows(labelled)
            example_vectors = examples.features.concatenate_views(stage_weights[0])
            suggested = select_with_head(
                dataset.images.features[unlabelled],
                examples,
                example_vectors,
                stage_weights,
                BATCH_SIZE,
            )
            labelled = np.concatenate([labelled, unlabelled[suggested]])
            if len(labelled) in LABEL_COUNTS:
                selections = (labelled, pool[: len(labelled)])
                errors.append([compute_errors(dataset, rows, pool) for rows in selections])
    return np.array(errors)


def select_exponent_index(results):
    return int(np.mean([np.abs(errors).mean((0, 1)) for errors in results], 0).argmin())


def main():
    options = create_subset_parser(__doc__).parse_args()
    datasets = load_field_datasets(options.data, "default", options.per_class, options.sets)
    results = {name: measure_dataset(dataset) for name, dataset in datasets.items()}
    print(f"Exponent from all sets: {EXPONENTS[select_exponent_index(results.values())]}")
    columns = ("Active", "Random", "Active, uncorrected", "Random, uncorrected")
    print_header("Mean absolute error (bias), points", "Exponent", *columns)
    rows = []
    for name, errors in results.items():
        index = select_exponent_index(results[other] for other in results if other != name)
        selected = np.concatenate([errors[..., index], errors[..., 0]], axis=1)
        rows.append(np.stack([np.abs(selected).mean(0), selected.mean(0)], axis=1))
        print_row(
            name, EXPONENTS[index], *(f"{error:.1f} ({bias:+.1f})" for error, bias in rows[-1])
        )
    print_row("Mean", "", *(f"{error:.1f} ({bias:+.1f})" for error, bias in np.mean(rows, 0)))


if __name__ == "__main__":
    main()
