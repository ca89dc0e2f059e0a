"""Recall of a zero-shot class, before and after it is merged into another class."""

import numpy as np

from benchmarks.common import print_header, print_row
from benchmarks.field_datasets import create_subset_parser, predict_features
from benchmarks.zero_shot_datasets import NATURAL_NAME_DATASETS, load_zero_shot_datasets

TASK_COUNT = 10
# Per table column: the example count of every class except the merged one.
SHOTS = {"Names alone": 0, "Three examples of the other classes": 3}


def measure_task(dataset, shots, generator):
    """Return the fraction of source images that get either label and are not `unknown`."""
    images = dataset.encoded.images
    source_id, *other_ids = generator.permutation(len(images.classes))
    source, target = images.classes[[source_id, other_ids[0]]].tolist()
    examples = dataset.encoded.sample_rows(generator, other_ids, shots)
    features = images.features[images.class_indices == source_id]
    recalls = []
    for names in (dataset.names, dataset.names.rename_class(source, target)):
        predictions = predict_features(dataset.fit(examples, names), features)
        recalls.append(
            np.mean(
                [
                    prediction.label in (source, target) and not prediction.unknown
                    for prediction in predictions
                ]
            )
        )
    return recalls


def main():
    options = create_subset_parser(__doc__).parse_args()
    datasets = load_zero_shot_datasets(
        options.data, options.per_class, [n for n in options.sets if n in NATURAL_NAME_DATASETS]
    )
    print_header("Recall before / after merging, %", *SHOTS)
    for name, dataset in datasets.items():
        generator = np.random.default_rng(0)
        recalls = [
            [measure_task(dataset, n, generator) for _ in range(TASK_COUNT)] for n in SHOTS.values()
        ]
        print_row(
            name, *(f"{before:.0f} / {after:.0f}" for before, after in 100 * np.mean(recalls, 1))
        )


if __name__ == "__main__":
    main()
