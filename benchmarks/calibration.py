"""Calibration, prediction sets, novelty detection and cross-validation, pooled over many tasks."""

from collections import defaultdict

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy_estimation import print_estimate_errors
from benchmarks.common import print_header, print_row
from benchmarks.feature_datasets import load_test_datasets, load_tuning_datasets
from benchmarks.field_datasets import create_subset_parser, load_field_datasets
from handful import EpisodeSampler, FewShotClassifier
from handful.classification.calibration import compute_calibration_error


def sample_tasks(dataset, shots, way_counts, queries=10):
    """Yield tasks for each of `way_counts`, with about equally many queries per way count."""
    for ways in way_counts:
        batch = EpisodeSampler(dataset, ways, shots, queries).sample(range(max(4, 300 // ways)))
        tensors = (batch.support.x, batch.support.y, batch.queries, batch.targets)
        yield from zip(*(tensor.numpy() for tensor in tensors), strict=True)


def measure_predictions(dataset, foreign, shots, way_counts):
    metrics = defaultdict(list)
    generator = np.random.default_rng(0)
    for x, y, queries, targets in sample_tasks(dataset, shots, way_counts):
        model = FewShotClassifier(None).fit(x, y)
        for prediction, target in zip(model.classify(queries), targets, strict=True):
            metrics["confidence"].append(prediction.confidence)
            metrics["correct"].append(prediction.label == target)
            metrics["covered"].append(target in prediction.candidates)
            metrics["candidates"].append(len(prediction.candidates))
            metrics["known"].append(prediction.unknown)
        foreign_sample = generator.choice(foreign, len(queries))
        metrics["foreign"] += [prediction.unknown for prediction in model.classify(foreign_sample)]
    error = compute_calibration_error(np.array(metrics["confidence"]), np.array(metrics["correct"]))
    accuracy, covered, known_flagged, foreign_flagged = (
        f"{100 * np.mean(metrics[key]):.1f}" for key in ("correct", "covered", "known", "foreign")
    )
    return (
        accuracy,
        f"{error:.3f}",
        covered,
        f"{np.mean(metrics['candidates']):.2f}",
        known_flagged,
        foreign_flagged,
    )


def measure_novelty(dataset, shots):
    """Return the AUROC of separating the classes without examples from the half with them."""
    aurocs = []
    known_count = len(dataset.classes) // 2
    for x, y, queries, targets in sample_tasks(dataset, shots, [len(dataset.classes)]):
        examples = x[y < known_count]
        predictions = FewShotClassifier(None).fit(examples, y[y < known_count]).classify(queries)
        scores = [prediction.novelty for prediction in predictions], -(queries @ examples.T).max(1)
        aurocs.append([roc_auc_score(targets >= known_count, score) for score in scores])
    return "{:.3f} ({:.3f})".format(*np.mean(aurocs, 0))


def measure_cross_validation(dataset):
    """Return interval coverage, and label-issue recall and false-positive rate, in percent."""
    is_covered = []
    is_detected = []
    false_positive_rates = []
    for x, y, queries, targets in sample_tasks(
        dataset, 5, sorted({5, len(dataset.classes)}), int(dataset.y.bincount().min()) - 5
    ):
        model = FewShotClassifier(None).fit(x, y)
        low, high = np.round(model.review_.interval, 2)  # Rounded as the command prints them.
        is_covered.append(low <= round(model.score(queries, targets), 2) <= high)
        false_positive_rates.append(len(model.review_.suspects) / len(y))
        corrupted = model.fit([*x, queries[0]], [*y, (targets[0] + 1) % (y.max() + 1)])
        is_detected.append(
            f"example {len(x)}" in [issue.example for issue in corrupted.review_.suspects]
        )
    return [
        f"{100 * np.mean(values):.1f}" for values in (is_covered, is_detected, false_positive_rates)
    ]


def main():
    argument_parser = create_subset_parser(__doc__)
    argument_parser.add_argument("--choosing", action="store_true", help="use the tuning datasets")
    argument_parser.add_argument("--encoder", help="encode 25 images per class with this")
    argument_parser.add_argument(
        "--field", action="store_true", help="measure the accuracy estimate on field datasets"
    )
    argument_parser.add_argument(
        "--crops", action="store_true", help="with --field: cropped bursts too"
    )
    options = argument_parser.parse_args()
    if options.field:
        datasets = load_field_datasets(
            options.data, options.encoder or "default", options.per_class, options.sets
        )
        print_estimate_errors(datasets, with_crops=options.crops)
        return
    datasets = (
        load_tuning_datasets(options.data)
        if options.choosing
        else load_test_datasets(options.data, options.encoder)
    )
    columns = ("Accuracy %", "Calibration error", "Covered %", "Candidates")
    print_header("Examples", "Set", *columns, "Known flagged %", "Foreign flagged %")
    for shots, small_way_counts in [(1, (2, 5)), (2, (2, 5)), (5, (2, 5)), (5, ())]:
        for name, (dataset, foreign_names) in datasets.items():
            foreign = np.concatenate([datasets[other][0].x for other in foreign_names])
            way_counts = sorted({*small_way_counts, len(dataset.classes)})
            suffix = "" if small_way_counts else ", all-way"
            print_row(
                f"{shots}{suffix}", name, *measure_predictions(dataset, foreign, shots, way_counts)
            )
    novelty = (f"AUROC, {shots}-shot (nearest example's)" for shots in (1, 5))
    print_header("Set", *novelty, "Interval held %", "Planted error named %", "Others named %")
    for name, (dataset, _) in datasets.items():
        print_row(
            name,
            measure_novelty(dataset, 1),
            measure_novelty(dataset, 5),
            *measure_cross_validation(dataset),
        )


if __name__ == "__main__":
    main()
