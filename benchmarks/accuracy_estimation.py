"""Error of the accuracy estimate with image bursts, active learning and class imbalance."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import print_header, print_row
from benchmarks.field_datasets import parse_frame_numbers
from handful import load_image
from handful.pipeline.example_encoding import encode_examples

TASK_COUNT = 20
PHOTOS_PER_CLASS = 3
# A synthetic burst is several crops of one photo, `CROP_SHIFT` pixels apart.
FRAMES_PER_BURST = 3
CROP_SHIFT = 2
INITIAL_LABEL_COUNT = 30
LABELS_PER_ROUND = 20
MAX_ROUNDS = 6


class EstimateMetrics(defaultdict):
    """Estimated and true accuracy: one list per metric, with one value per task."""

    def __init__(self):
        super().__init__(list)

    def record_task(self, result, is_correct):
        estimate = result.estimate_accuracy()
        report = result.model.report
        self["true"].append(is_correct.mean())
        self["estimated"].append(estimate.correct_count / estimate.image_count)
        self["error"].append(abs(self["estimated"][-1] - is_correct.mean()))
        min_count, max_count = np.floor(estimate.lower_bound), np.ceil(estimate.upper_bound)
        self["covered"].append(min_count <= is_correct.sum() <= max_count)
        self["flagged"].append(np.mean([prediction.unknown for prediction in result.predictions]))
        if report.interval:
            self["cross-validation"].append(report.accuracy)
            low, high = np.round(report.interval, 2)
            self["cross-validation covered"].append(low <= round(is_correct.mean(), 2) <= high)

    def compute_means(self, *keys):
        return [100 * np.mean(self[key]) if self[key] else np.nan for key in keys]


def print_table(title, columns, metrics_by_name):
    print_header(title, *columns.values())
    rows = {name: metrics.compute_means(*columns) for name, metrics in metrics_by_name.items()}
    for name, row in {**rows, "Mean": np.nanmean(list(rows.values()), 0)}.items():
        print_row(name, *("" if np.isnan(cell) else f"{cell:.1f}" for cell in row))


def encode_cropped_bursts(dataset, rows):
    """Encode a synthetic burst of shifted crops for each of `rows`, in order."""
    with tempfile.TemporaryDirectory() as directory:
        paths = []
        crop_margin = CROP_SHIFT * (FRAMES_PER_BURST - 1)
        for row in rows:
            photo = load_image(dataset.images.names[row])
            for left in range(0, crop_margin + 1, CROP_SHIFT):
                # Avoid consecutive numbers, which would reveal the burst.
                paths.append(Path(directory, f"{row}-{'abc'[left // CROP_SHIFT]}.png"))
                photo.crop((left, 0, photo.width - crop_margin + left, photo.height)).save(
                    paths[-1]
                )
        return encode_examples(
            dataset.encoder, paths, dataset.images.labels[rows].repeat(FRAMES_PER_BURST)
        )


def measure_cropped_bursts(dataset, generator):
    classes = dataset.sample_classes(generator)
    metrics = EstimateMetrics()
    photos = dataset.sample_rows(generator, classes, 3 * PHOTOS_PER_CLASS).reshape(len(classes), -1)
    frames = encode_cropped_bursts(dataset, photos.ravel())
    frame_rows = np.arange(len(frames)).reshape(*photos.shape, FRAMES_PER_BURST)
    for _ in range(TASK_COUNT):
        selected = generator.permutation(photos.shape[1])[:PHOTOS_PER_CLASS]
        model = dataset.fit(frames.select_rows(frame_rows[:, selected].ravel()))
        metrics.record_task(
            *dataset.classify(model, dataset.find_query_rows(classes, photos[:, selected]))
        )
    return metrics


def measure_real_bursts(dataset, generator, burst_count, *, is_renamed=False):
    """Measure tasks whose examples are `burst_count` runs of consecutive frames per class.

    With `is_renamed`, the file names no longer show that the frames are consecutive.
    """
    numbers = parse_frame_numbers(dataset.images.names)
    metrics = EstimateMetrics()
    classes = np.arange(len(dataset.images.classes))
    for _ in range(2 * TASK_COUNT):
        examples = []
        for members in (
            np.flatnonzero(dataset.images.class_indices == class_id) for class_id in classes
        ):
            runs = np.split(members, np.flatnonzero(np.diff(numbers[members]) > 2) + 1)
            runs = [run[:FRAMES_PER_BURST] for run in runs if len(run) > 1]
            examples += [
                row for run in generator.permutation(len(runs))[:burst_count] for row in runs[run]
            ]
        encoded = dataset.images.select_rows(np.array(examples))
        if is_renamed:
            encoded = replace(encoded, names=[f"{index}.jpg" for index in range(len(encoded))])
        metrics.record_task(
            *dataset.classify(dataset.fit(encoded), dataset.find_query_rows(classes, examples))
        )
    return metrics


def measure_active_learning(dataset, generator):
    """Measure least-confidence sampling: 30 initial labels, then 20 per round."""
    metrics = EstimateMetrics()
    for _ in range(TASK_COUNT // 4):
        classes = dataset.sample_classes(generator)
        pool = np.flatnonzero(np.isin(dataset.images.class_indices, classes))
        examples = dataset.sample_rows(generator, classes, INITIAL_LABEL_COUNT // len(classes))
        for _ in range(min(MAX_ROUNDS, (len(pool) // 2 - len(examples)) // LABELS_PER_ROUND) + 1):
            unlabelled = np.setdiff1d(pool, examples)
            result, is_correct = dataset.classify(dataset.fit(examples), unlabelled)
            metrics.record_task(result, is_correct)
            least_confident = np.argsort(
                [prediction.confidence for prediction in result.predictions]
            )
            examples = np.concatenate([examples, unlabelled[least_confident[:LABELS_PER_ROUND]]])
    return metrics


def measure_fixed_shots(dataset, generator, shots):
    """Measure tasks whose classes cycle through `shots`, with equally many queries per class."""
    metrics = EstimateMetrics()
    for _ in range(TASK_COUNT):
        examples, queries = dataset.sample_task(generator, shots, queries=40)
        metrics.record_task(*dataset.classify(dataset.fit(examples), queries))
    return metrics


def print_estimate_errors(datasets, *, with_crops):
    """Print all tables. `with_crops` adds synthetic bursts, whose frames must be encoded."""

    def measure_datasets(measure, *arguments):
        return {
            name: measure(dataset, np.random.default_rng(0), *arguments)
            for name, dataset in datasets.items()
        }

    columns = {"true": "True %", "estimated": "Stated %", "error": "Mean gap"}
    columns |= {"covered": "Range held %", "flagged": "Good images flagged %"}
    fit_columns = columns | {
        "cross-validation": "`fit` stated %",
        "cross-validation covered": "Its interval held %",
    }
    real_bursts = {
        f"{count} a class{', renamed' if is_renamed else ''}": measure_real_bursts(
            datasets["camera-trap"], np.random.default_rng(0), count, is_renamed=is_renamed
        )
        for count in (1, 3)
        for is_renamed in (False, True)
    }
    print_table("Bursts of the camera trap", fit_columns, real_bursts)
    if with_crops:
        print_table(
            "Three cropped bursts a class", fit_columns, measure_datasets(measure_cropped_bursts)
        )
    print_table("Labelling in rounds", columns, measure_datasets(measure_active_learning))
    print_table("Five examples a class", fit_columns, measure_datasets(measure_fixed_shots, [5]))
    print_table("One example a class", columns, measure_datasets(measure_fixed_shots, [1]))
    print_table(
        "Classes of 30 and of 1", fit_columns, measure_datasets(measure_fixed_shots, [30, 1])
    )
