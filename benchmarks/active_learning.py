"""Labels needed for 95% accuracy on an image pool, with an error-free simulated annotator.

    python -m benchmarks.active_learning DATA

The annotator labels batches of twelve, as on the page, and those labels count as correct. Each run
samples 90% of a dataset, so that runs differ. The baseline labels at random with dinov2-small.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from benchmarks.common import create_parser
from benchmarks.field_datasets import FIELD_DATASETS, load_dataset
from handful.labelling.stopping import TARGET_ACCURACY, evaluate_stopping_criterion
from handful.labelling.suggesting import select_with_head

# The acquisition function's constants were tuned on these datasets only.
TUNING_DATASETS = ("blood-cells", "camera-trap", "clothing", "plankton")
BASELINE_ENCODER = "dinov2-small"
BATCH_SIZE = 12
POOL_FRACTION = 0.9


@dataclass(frozen=True)
class RoundResult:
    label_count: int
    accuracy: float
    estimated_accuracy: float | None = None
    may_stop: bool = False


def simulate_labelling(dataset, seed, *, at_random):
    """Return a result per round, until accuracy is 95% and the stopping criterion has been met."""
    generator = np.random.default_rng(seed)
    pool = generator.permutation(len(dataset.images))[: int(POOL_FRACTION * len(dataset.images))]
    stage_weights = [stage.weights for stage in dataset.encoder.stages]
    labelled = np.empty(0, np.intp)
    rounds = [RoundResult(0, 0)]
    while len(unlabelled := pool[~np.isin(pool, labelled)]):
        examples = dataset.images.select_rows(labelled)
        selected = np.arange(min(BATCH_SIZE, len(unlabelled)))
        if not at_random:
            example_vectors = examples.features.concatenate_views(stage_weights[0])
            selected = select_with_head(
                dataset.images.features[unlabelled],
                examples,
                example_vectors,
                stage_weights,
                BATCH_SIZE,
            )
        labelled = np.concatenate([labelled, unlabelled[selected]])
        unlabelled = np.delete(unlabelled, selected)
        counts = Counter(dataset.images.labels[labelled].tolist())
        if not len(unlabelled):
            rounds.append(RoundResult(len(labelled), 1, 1, may_stop=True))
        elif len(counts) > 1:
            result, is_correct = dataset.classify(dataset.fit(labelled), unlabelled)
            estimate = result.estimate_accuracy().add_verified_labels(len(labelled))
            criterion = evaluate_stopping_criterion(estimate, counts, len(unlabelled))
            accuracy = (len(labelled) + is_correct.sum()) / len(pool)
            rounds.append(
                RoundResult(len(labelled), accuracy, criterion.accuracy, criterion.may_stop)
            )
        is_reached = any(entry.accuracy >= TARGET_ACCURACY for entry in rounds)
        if is_reached and (at_random or any(entry.may_stop for entry in rounds)):
            break
    return rounds


def interpolate_label_count(rounds):
    """Return the label count at 95% accuracy, interpolated within the round that reaches it."""
    first_index = next(
        index for index, entry in enumerate(rounds) if entry.accuracy >= TARGET_ACCURACY
    )
    endpoints = rounds[first_index - 1 : first_index + 1]
    return np.interp(
        TARGET_ACCURACY,
        [entry.accuracy for entry in endpoints],
        [entry.label_count for entry in endpoints],
    )


def main():
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--encoder", default="default")
    argument_parser.add_argument("--runs", type=int, default=5)
    argument_parser.add_argument("--sets", nargs="+", default=FIELD_DATASETS)
    options = argument_parser.parse_args()

    print("| Set | Images | At random | Suggested | Ratio | Told to stop at | Right by then |")
    print("|---|---|---|---|---|---|---|")
    ratios = []
    errors = []
    for name in options.sets:
        directory = options.data / "field" / name
        seeds = range(options.runs)
        baseline = load_dataset(directory, BASELINE_ENCODER)
        dataset = load_dataset(directory, options.encoder)
        random_count = np.mean(
            [
                interpolate_label_count(simulate_labelling(baseline, seed, at_random=True))
                for seed in seeds
            ]
        )
        runs = [simulate_labelling(dataset, seed, at_random=False) for seed in seeds]
        suggested_count = np.mean([interpolate_label_count(run) for run in runs])
        stops = [next(entry for entry in run if entry.may_stop) for run in runs]
        ratios.append(suggested_count / random_count)
        errors += [
            entry.estimated_accuracy - entry.accuracy
            for run in runs
            for entry in run
            if entry.estimated_accuracy
        ]
        title = f"{name} *" if name in TUNING_DATASETS else name
        print(
            f"| {title} | {int(POOL_FRACTION * len(dataset.images))} "
            f"| {random_count:.0f} | {suggested_count:.0f} | {ratios[-1]:.2f} "
            f"| {np.mean([entry.label_count for entry in stops]):.0f} "
            f"| {np.mean([entry.accuracy for entry in stops]):.1%} |",
            flush=True,
        )
    print(f"\nThe median ratio is {np.median(ratios):.2f}. * The strategy was tuned on this set.")
    print(
        f"The accuracy estimate is off by {100 * np.mean(np.abs(errors)):.1f} points on average, "
        f"with a bias of {100 * np.mean(errors):+.1f}."
    )


if __name__ == "__main__":
    main()
