"""Effect of negative examples of an unlisted class on the `unknown` rate.

python -m benchmarks.negative_examples DATA [--per-class 30]
"""

import numpy as np

from benchmarks.common import print_header, print_row
from benchmarks.field_datasets import create_subset_parser, load_dataset, load_field_datasets
from handful.zero_shot.text_embedding import embed_descriptions

TRIAL_COUNT = 20
SHOTS = 5
NEGATIVE_COUNT = 10
# Datasets whose class names are natural language.
ZERO_SHOT_DATASETS = {"camera-trap", "clothing", "rsscn7"}


def measure_trial(dataset, generator, names=None):
    """Return the flagged fractions of unlisted and of known images, without and with negatives."""
    unlisted, *known = classes = generator.permutation(dataset.sample_classes(generator))
    examples = dataset.sample_rows(generator, known, 0 if names else SHOTS)
    negatives = dataset.sample_rows(generator, [unlisted], NEGATIVE_COUNT)
    queries = dataset.find_query_rows(classes, np.concatenate([examples, negatives]))
    is_unlisted = dataset.images.class_indices[queries] == unlisted
    if not is_unlisted.any():  # All its images share a burst with a negative example.
        return [np.nan] * 4
    descriptions = names.select_classes(dataset.images.classes[known].tolist()) if names else None
    without_negatives = dataset.fit(examples, descriptions=descriptions)
    with_negatives = dataset.fit(
        examples, descriptions=descriptions, negatives=dataset.images.select_rows(negatives)
    )
    fractions = []
    for model in (without_negatives, with_negatives):
        unknown = model.predict(dataset.images.features[queries]).unknown
        fractions += [unknown[is_unlisted].mean(), unknown[~is_unlisted].mean()]
    return fractions


def main():
    options = create_subset_parser(__doc__).parse_args()
    rows = {}
    for name, dataset in load_field_datasets(
        options.data, "default", options.per_class, options.sets
    ).items():
        if len(dataset.images.classes) > 2:
            generator = np.random.default_rng(1000)
            rows[name] = np.nanmean(
                [measure_trial(dataset, generator) for _ in range(TRIAL_COUNT)], 0
            )
    rows["Mean"] = np.mean(list(rows.values()), 0)
    for name in sorted(set(options.sets) & ZERO_SHOT_DATASETS):
        dataset = load_dataset(
            options.data / "field" / name, "default", per_class=options.per_class
        )
        names = embed_descriptions(dict.fromkeys(dataset.images.classes.tolist(), ""))
        generator = np.random.default_rng(1000)
        trials = [measure_trial(dataset, generator, names) for _ in range(TRIAL_COUNT)]
        rows[f"{name}, from names alone"] = np.nanmean(trials, 0)
    print_header("Set", "Unlisted, without", "Known, without", "Unlisted, with", "Known, with")
    for name, row in rows.items():
        print_row(name, *(f"{fraction:.0%}" for fraction in row))


if __name__ == "__main__":
    main()
