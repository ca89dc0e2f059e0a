"""Zero-shot accuracy on the field datasets: names only, with examples, and with mixed classes.

Each dataset is scored with constants that were fitted on the other datasets.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import ImageOps

from benchmarks.common import create_parser, print_header, print_row
from benchmarks.field_datasets import predict_features
from benchmarks.tune_zero_shot import ZeroShotConstants, cross_validate_constants
from benchmarks.zero_shot_datasets import NAME_KINDS, NATURAL_NAME_DATASETS, load_zero_shot_datasets
from handful import load_image
from handful.classification.calibration import compute_calibration_error
from handful.core.inference import run_predictor

# Shots, ways, and the fraction of `--tasks` to run.
TASK_SHAPES = ((1, 10, 1), (5, 10, 0.25), (20, 10, 0.1), (1, 2, 1))


def score_queries(dataset, classifier, rows):
    """Return, for each of `rows`, correctness, the top probability and the `unknown` flag."""
    images = dataset.encoded.images
    batch = run_predictor(classifier, images.features[rows])
    labels = classifier.info.classes[batch.label_indices]
    return labels == images.labels[rows], batch.probabilities.max(1), batch.unknown


def measure_names_only(dataset, other_datasets):
    """Return all-way metrics, with `other_datasets` as out-of-distribution images."""
    classifier = dataset.fit([], dataset.names)
    is_correct, confidences, unknown = score_queries(
        dataset, classifier, np.arange(len(dataset.encoded.images))
    )
    foreign = [
        score_queries(other, classifier, np.arange(len(other.encoded.images)))[2].mean()
        for other in other_datasets
    ]
    return {
        "Chance": 1 / len(dataset.names.classes),
        "Right": is_correct.mean(),
        "Mean top probability": confidences.mean(),
        "Calibration error": compute_calibration_error(confidences, is_correct),
        "Called unknown": unknown.mean(),
        "Foreign images called unknown": np.mean(foreign),
    }


def measure_names_with_examples(dataset, shots, ways, task_count):
    """Return accuracy without names, and the paired gain from each of `NAME_KINDS`."""
    generator = np.random.default_rng(0)
    scores = defaultdict(list)
    for _ in range(task_count):
        examples, queries = dataset.encoded.sample_task(generator, shots, ways, queries=10)
        scores["baseline"].append(
            score_queries(dataset, dataset.encoded.fit(examples).predictor, queries)
        )
        for kind in NAME_KINDS:
            classifier = dataset.fit(examples, dataset.create_names(examples, generator, kind))
            scores[kind].append(score_queries(dataset, classifier, queries))
    pooled = {kind: np.concatenate(task_scores, axis=1) for kind, task_scores in scores.items()}
    baseline_accuracy = pooled["baseline"][0].mean()
    return {
        "Without names": baseline_accuracy,
        **{f"Gain: {kind}": pooled[kind][0].mean() - baseline_accuracy for kind in NAME_KINDS},
        "Calibration error without": compute_calibration_error(*pooled["baseline"][1::-1]),
        "With": compute_calibration_error(*pooled["real"][1::-1]),
    }


def measure_mixed_classes(dataset, shots, kind, task_count):
    """Return metrics when only some classes have examples; those classes get names of `kind`."""
    generator = np.random.default_rng(0)
    labels = dataset.encoded.images.labels
    scores = []
    for _ in range(task_count):
        examples, queries, all_examples = dataset.sample_mixed_task(generator, shots)
        names = dataset.create_names(all_examples, generator, kind, labels[examples])
        is_correct, confidences, _ = score_queries(dataset, dataset.fit(examples, names), queries)
        is_correct_by_name = score_queries(
            dataset, dataset.fit([], dataset.create_names(all_examples, generator)), queries
        )[0]
        scores.append(
            [
                is_correct,
                confidences,
                is_correct_by_name,
                np.isin(labels[queries], labels[examples]),
            ]
        )
    is_correct, confidences, is_correct_by_name, is_seen = np.concatenate(scores, axis=1)
    return {
        "Real names alone": is_correct_by_name.mean(),
        "Mixed": is_correct.mean(),
        "Classes with examples": is_correct[is_seen == 1].mean(),
        "Classes without": is_correct[is_seen == 0].mean(),
        "Calibration error": compute_calibration_error(confidences, is_correct),
    }


def plot_predictions(dataset, path):
    """Save a figure to `path` with one random image per class and its zero-shot prediction."""
    images = dataset.encoded.images
    generator = np.random.default_rng(0)
    rows = dataset.encoded.sample_rows(generator, range(len(images.classes)), 1)
    predictions = predict_features(dataset.fit([], dataset.names), images.features[rows])
    figure = Figure((8, 3.9), layout="constrained")
    for axes, row, prediction in zip(figure.subplots(2, 5).flat, rows, predictions, strict=True):
        axes.imshow(ImageOps.fit(load_image(images.names[row]), (200, 200)))
        true_label = images.labels[row]
        is_wrong = prediction.label != true_label
        title = f"{prediction.label}\n(filed as {true_label})" if is_wrong else prediction.label
        axes.set_title(title, fontsize=10, color="firebrick" if is_wrong else "black")
        axes.set_axis_off()
    figure.savefig(path, dpi=110)


def print_table(title, datasets, constants, measure):
    rows = {}
    for name, dataset in datasets.items():
        with constants[name].patch_library():
            rows[name] = measure(dataset)
    columns = list(next(iter(rows.values())))
    rows["Mean"] = {key: np.mean([row[key] for row in rows.values()]) for key in columns}
    print_header(title, *columns)
    for name, row in rows.items():
        cells = (format(100 * row[key], "+.1f" if "Gain" in key else ".1f") for key in columns)
        print_row(name, *cells)


def main():
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--tasks", type=int, default=100, help="1-shot tasks per dataset")
    argument_parser.add_argument(
        "--shipped", action="store_true", help="use the package's constants"
    )
    argument_parser.add_argument("--picture", type=Path, help="only save the guide's figure")
    options = argument_parser.parse_args()
    datasets = load_zero_shot_datasets(options.data)
    if options.picture:
        plot_predictions(datasets["clothing"], options.picture)
        return
    constants = (
        dict.fromkeys(datasets, ZeroShotConstants())
        if options.shipped
        else cross_validate_constants(datasets)
    )

    def list_other_datasets(dataset):
        return [other for other in datasets.values() if other is not dataset]

    print_table(
        "Names alone",
        datasets,
        constants,
        lambda dataset: measure_names_only(dataset, list_other_datasets(dataset)),
    )
    for shots, ways, task_fraction in TASK_SHAPES:
        shape = (shots, ways, round(task_fraction * options.tasks))
        title = f"{shots} of up to {ways} classes"
        print_table(
            title,
            datasets,
            constants,
            lambda dataset, shape=shape: measure_names_with_examples(dataset, *shape),
        )
    natural_datasets = {name: datasets[name] for name in NATURAL_NAME_DATASETS}
    for shots, kind in ((1, "real"), (5, "real"), (1, "codes"), (5, "codes")):
        case = (shots, kind, options.tasks // 2)
        title = f"{shots} of some classes, with {kind} for names"
        print_table(
            title,
            natural_datasets,
            constants,
            lambda dataset, case=case: measure_mixed_classes(dataset, *case),
        )


if __name__ == "__main__":
    main()
