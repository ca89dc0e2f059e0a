"""Accuracy, calibration and novelty detection of the encoder presets and `dinov2-small`.

Every encoder gets the same tasks. Each field dataset is scored with constants that were fitted on
the other datasets.
"""

from collections import defaultdict

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.common import create_parser, print_header, print_row
from benchmarks.field_datasets import (
    EASY_DATASETS,
    FIELD_DATASETS,
    load_preset_dataset,
    predict_features,
)
from benchmarks.tune_view_weights import ViewConstants, cross_validate_constants
from handful.classification.calibration import compute_calibration_error

ENCODERS = ("dinov2-small", "fast", "balanced", "default", "accurate")
TASK_COUNT = 40


def measure_metrics(dataset, foreign, shots, task_count=TASK_COUNT, ways=10, queries=20):
    """Return mean metrics over random tasks. `foreign` holds out-of-distribution features."""
    metrics = defaultdict(list)
    generator = np.random.default_rng(0)
    for _ in range(task_count):
        examples, query_rows = dataset.sample_task(generator, shots, ways, queries)
        model = dataset.fit(examples)
        result, is_correct = dataset.classify(model, query_rows)
        labels = dataset.images.labels[query_rows]
        metrics["accuracy"] += is_correct.tolist()
        metrics["confidence"] += [prediction.confidence for prediction in result.predictions]
        metrics["known flagged"] += [prediction.unknown for prediction in result.predictions]
        metrics["covered"] += [
            label in prediction.candidates
            for prediction, label in zip(result.predictions, labels, strict=True)
        ]
        metrics["looked at closely"] += _compute_last_stage_mask(
            model.predictor, dataset.images.features[query_rows]
        )
        foreign_sample = foreign[generator.permutation(len(foreign))[:40]]
        metrics["foreign flagged"] += [
            prediction.unknown for prediction in predict_features(model.predictor, foreign_sample)
        ]
    error = compute_calibration_error(
        np.array(metrics["confidence"]), np.array(metrics["accuracy"])
    )
    return {name: np.mean(values) for name, values in metrics.items()} | {
        "calibration error": error
    }


def _compute_last_stage_mask(classifier, features):
    if len(classifier.stages) == 1:
        return [any("siglip" in view for view in features.views)] * len(features)
    exit_margins = classifier.stages[0].compute_scores(np, features.views).exit_margin
    return (exit_margins[:, 0] <= 0).tolist()


def measure_novelty_auroc(dataset, task_count=TASK_COUNT // 2):
    """Return the AUROC of `novelty` for a class whose examples are withheld."""
    aurocs = []
    generator = np.random.default_rng(0)
    for _ in range(task_count if len(dataset.images.classes) > 2 else 0):
        examples, query_rows = dataset.sample_task(generator, 5)
        ids = dataset.images.class_indices
        result, _ = dataset.classify(
            dataset.fit(examples[ids[examples] != ids[query_rows[0]]]), query_rows
        )
        novelty = [prediction.novelty for prediction in result.predictions]
        aurocs.append(roc_auc_score(ids[query_rows] == ids[query_rows[0]], novelty))
    return np.mean(aurocs) if aurocs else np.nan


def print_metric(title, results, key, cell_format="{:.1f}", scale=100):
    print_header(title, *FIELD_DATASETS, "Mean")
    for encoder, by_dataset in results.items():
        values = [by_dataset[name][key] for name in FIELD_DATASETS]
        cells = (scale * value for value in (*values, np.nanmean(values)))
        print_row(
            f"`{encoder}`", *("" if np.isnan(cell) else cell_format.format(cell) for cell in cells)
        )


def collect_foreign_features(datasets, name):
    features = [
        dataset.images.features[::10] for other, dataset in datasets.items() if other != name
    ]
    return type(features[0]).concatenate(features)


def print_field_tables(data_directory, encoders, constants):
    results = {shots: defaultdict(dict) for shots in (5, 1)}
    for encoder in encoders:
        datasets = {
            name: load_preset_dataset(data_directory / "field" / name, encoder)
            for name in FIELD_DATASETS
        }
        for name, dataset in datasets.items():
            with constants.get(name, ViewConstants()).patch_library():
                for shots, by_encoder in results.items():
                    by_encoder[encoder][name] = measure_metrics(
                        dataset, collect_foreign_features(datasets, name), shots
                    )
                results[5][encoder][name]["AUROC"] = measure_novelty_auroc(dataset)
    for shots, by_encoder in results.items():
        for key in ("accuracy", "looked at closely", "covered", "known flagged", "foreign flagged"):
            print_metric(f"{shots}-shot: {key} %", by_encoder, key)
        print_metric(
            f"{shots}-shot: calibration error", by_encoder, "calibration error", "{:.3f}", 1
        )
    print_metric("5-shot: AUROC for a class left out", results[5], "AUROC", "{:.3f}", 1)


def print_easy_table(data_directory, encoders):
    print_header("All-way 5-shot accuracy %", *EASY_DATASETS)
    for encoder in encoders:
        datasets = [
            load_preset_dataset(data_directory / name, encoder, count)
            for name, count in EASY_DATASETS.items()
        ]
        datasets[0] = datasets[0].select_alternate_classes(1)
        metrics = [
            measure_metrics(dataset, dataset.images.features[:1], 5, 12, ways=None, queries=5)
            for dataset in datasets
        ]
        print_row(f"`{encoder}`", *(f"{100 * result['accuracy']:.1f}" for result in metrics))


def main():
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--encoders", nargs="+", default=ENCODERS)
    argument_parser.add_argument("--as-shipped", action="store_true", help="leave no set out")
    options = argument_parser.parse_args()
    constants = {} if options.as_shipped else cross_validate_constants(options.data)
    print_field_tables(options.data, options.encoders, constants)
    print_easy_table(options.data, options.encoders)


if __name__ == "__main__":
    main()
