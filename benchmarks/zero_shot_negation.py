"""Balanced accuracy of negated class names, such as `shoes` and `not shoes`.

Each dataset is scored with a presence threshold that was fitted on the other datasets.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.common import print_header, print_row
from benchmarks.field_datasets import create_subset_parser, predict_features
from benchmarks.zero_shot_datasets import ZeroShotDataset, load_zero_shot_datasets
from handful.core.arrays import normalize_features
from handful.core.class_descriptions import ClassDescriptions, convert_to_words
from handful.zero_shot import matcher
from handful.zero_shot.text_embedding import embed_descriptions

THRESHOLDS = np.arange(0.06, 0.1, 0.002).round(3)
ANIMALS = ("bobcat", "cattle", "elk", "mountain_lion", "skunk", "squirrel")
TRIAL_COUNT = 2


class NegationPair(NamedTuple):
    """A name, its negation, and the dataset's classes that the name describes."""

    positive: str
    negative: str
    classes: tuple[str, ...]


BROAD_PAIRS = {
    "camera-trap": [
        NegationPair("animal", "no animal", ANIMALS),
        NegationPair("a forest with an animal", "a forest without an animal", ANIMALS),
    ],
    "clothing": [
        NegationPair("footwear", "non-footwear", ("shoes",)),
        NegationPair("a floor with shoes", "a floor without shoes", ("shoes",)),
    ],
    "rsscn7": [
        NegationPair("water", "no water", ("RiverLake",)),
        NegationPair(
            "land with buildings", "land without buildings", ("Industry", "Parking", "Resident")
        ),
    ],
}


def list_class_pairs(dataset):
    classes = [name for name in dataset.names.classes.tolist() if name != "empty"]
    return [
        NegationPair(convert_to_words(name), f"not {convert_to_words(name)}", (name,))
        for name in classes
    ]


def fit_threshold(datasets):
    """Return the threshold of maximum balanced accuracy.

    Images of the other datasets carry half of the negatives' weight.
    """
    embeddings = [
        normalize_features(dataset.encoded.images.features.views[dataset.view])
        for dataset in datasets
    ]
    accuracies = []
    for index, dataset in enumerate(datasets):
        foreign = np.concatenate(embeddings[:index] + embeddings[index + 1 :])
        for class_id, vector in enumerate(dataset.names.vectors):
            if dataset.names.classes[class_id] == "empty":
                continue
            is_positive = dataset.encoded.images.class_indices == class_id
            groups = (embeddings[index][is_positive], embeddings[index][~is_positive], foreign)
            positives, siblings, others = (
                ((group @ vector)[:, None] > THRESHOLDS).mean(0) for group in groups
            )
            accuracies.append(positives - (siblings + others) / 2)
    return float(THRESHOLDS[np.mean(accuracies, 0).argmax()])


def measure_pair(dataset, pair, extra_classes=(), shots=(0, 0), generator=None):
    """Return balanced accuracy, and the fraction of true negatives that are unknown.

    An unknown image counts as wrong. `shots` are the example counts of the name and its negation.
    """
    images = dataset.encoded.images
    labels = np.where(np.isin(images.labels, pair.classes), pair.positive, pair.negative)
    labels = np.where(np.isin(images.labels, extra_classes), images.labels, labels)
    names = embed_descriptions(dict.fromkeys(labels.tolist(), ""))
    relabelled = ZeroShotDataset(
        replace(dataset.encoded, images=replace(images, labels=labels)), names
    )
    examples = np.empty(0, np.intp)
    if any(shots):
        class_ids = names.classes.searchsorted([pair.positive, pair.negative])
        examples = relabelled.encoded.sample_rows(generator, class_ids, shots)
    rows = relabelled.encoded.find_query_rows(np.arange(len(names.classes)), examples)
    predictions = predict_features(relabelled.fit(examples, names), images.features[rows])
    unknown = np.array([prediction.unknown for prediction in predictions])
    correct = (
        np.array([prediction.label for prediction in predictions]) == labels[rows]
    ) & ~unknown
    recalls = [correct[labels[rows] == name].mean() for name in names.classes]
    return np.mean(recalls), unknown[labels[rows] == pair.negative].mean()


def measure_dataset(dataset, broad_pairs):
    results = defaultdict(list)
    generator = np.random.default_rng(0)
    for pair in list_class_pairs(dataset):
        results["X, not X"].append(measure_pair(dataset, pair))
        others = np.setdiff1d(dataset.names.classes, pair.classes)
        extra_classes = generator.permutation(others)[:2]
        results["With two more classes"].append(measure_pair(dataset, pair, extra_classes))
        for shots in ((1, 0), (0, 1), (1, 1), (5, 5)) * TRIAL_COUNT:
            row = "With {} examples of X, {} of not X".format(*shots)
            results[row].append(measure_pair(dataset, pair, (), shots, generator))
    for pair in broad_pairs:
        results[f"{pair.positive}, {pair.negative}"].append(measure_pair(dataset, pair))
    return {row: 100 * np.mean(values, 0) for row, values in results.items()}


def main():
    options = create_subset_parser(__doc__).parse_args()
    datasets = load_zero_shot_datasets(
        options.data, options.per_class, [n for n in options.sets if n in BROAD_PAIRS]
    )
    print(f"Threshold from all sets: {fit_threshold(list(datasets.values()))}")
    columns = ("Right %", "True negatives unknown %")
    print_header("Set", "Threshold", "Names", *columns, *(f"Read literally: {c}" for c in columns))
    for name, dataset in datasets.items():
        threshold = fit_threshold([other for other in datasets.values() if other is not dataset])
        with mock.patch.object(matcher, "PRESENCE_THRESHOLD", threshold):
            results = measure_dataset(dataset, BROAD_PAIRS[name])
        with mock.patch.object(ClassDescriptions, "find_complements", return_value=[]):
            baseline = measure_dataset(dataset, BROAD_PAIRS[name])
        for row, values in results.items():
            print_row(name, threshold, row, *(f"{v:.1f}" for v in (*values, *baseline[row])))


if __name__ == "__main__":
    main()
