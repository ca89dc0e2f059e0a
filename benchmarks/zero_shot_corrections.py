"""Out-of-distribution rates of a zero-shot model, before and after ten corrections.

Eight corrections are misclassified images. The other two are the dataset's most novel images or,
as a worst case, images of another dataset with the label of a random class.
"""

import numpy as np

from benchmarks.common import print_header, print_row
from benchmarks.field_datasets import create_subset_parser
from benchmarks.tune_novelty_threshold import sample_features
from benchmarks.zero_shot_datasets import NATURAL_NAME_DATASETS, load_zero_shot_datasets
from handful.core.examples import EncodedExamples
from handful.core.inference import run_predictor

TASK_COUNT = 8
CLASS_COUNTS = (4, 10)
ORDINARY_COUNT = 8
ATYPICAL_COUNT = 2


def compute_unknown_fraction(classifier, features):
    return run_predictor(classifier, features).unknown.mean()


def measure_task(dataset, other_datasets, class_count, generator):
    """Return the `unknown` fractions of in- and out-of-distribution images, per table column."""
    images = dataset.encoded.images
    rows = np.flatnonzero(
        np.isin(images.class_indices, dataset.encoded.sample_classes(generator, class_count))
    )
    rows = generator.permutation(rows)
    names = dataset.create_names(rows, generator)
    classifiers = [dataset.fit([], names)]
    batch = run_predictor(classifiers[0], images.features[rows])
    is_correct = names.classes[batch.probabilities.argmax(1)] == images.labels[rows]
    most_novel = rows[(-batch.novelty).argsort()[:ATYPICAL_COUNT]]
    ordinary = rows[is_correct.argsort(kind="stable")]
    ordinary = ordinary[~np.isin(ordinary, most_novel)][:ORDINARY_COUNT]

    other_datasets = [other_datasets[index] for index in generator.permutation(len(other_datasets))]
    unrelated = EncodedExamples(
        sample_features(other_datasets[:ATYPICAL_COUNT], 1, generator),
        generator.choice(names.classes, ATYPICAL_COUNT),
        ["unrelated"] * ATYPICAL_COUNT,
        [""] * ATYPICAL_COUNT,
    )
    for atypical in (images.select_rows(most_novel), unrelated):
        examples = images.select_rows(ordinary).merge_examples(atypical)
        classifiers.append(dataset.fit(examples, names))
    known = images.features[rows[~np.isin(rows, [*ordinary, *most_novel])]]
    foreign = sample_features(other_datasets[ATYPICAL_COUNT:], 15, generator)
    return [
        [compute_unknown_fraction(classifier, features) for features in (known, foreign)]
        for classifier in classifiers
    ]


def main():
    options = create_subset_parser(__doc__).parse_args()
    datasets = load_zero_shot_datasets(options.data, options.per_class, options.sets)
    columns = ("Names alone", "With the most novel images", "With unrelated images")
    print_header("Known / foreign images flagged, %", *columns)
    for name in (name for name in NATURAL_NAME_DATASETS if name in datasets):
        generator = np.random.default_rng(0)
        other_datasets = [datasets[other].encoded for other in datasets if other != name]
        fractions = [
            measure_task(datasets[name], other_datasets, class_count, generator)
            for class_count in CLASS_COUNTS * TASK_COUNT
        ]
        print_row(
            name,
            *(f"{known:.1f} / {foreign:.0f}" for known, foreign in 100 * np.mean(fractions, 0)),
        )


if __name__ == "__main__":
    main()
