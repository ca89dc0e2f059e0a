"""The field datasets with text embeddings of their real class names or of uninformative ones."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from benchmarks.field_datasets import FIELD_DATASETS, EncodedDataset, load_field_datasets
from handful.core.class_descriptions import ClassDescriptions
from handful.core.examples import EncodedExamples
from handful.core.predictor import FitRequest
from handful.heads.kernel_ridge import KernelRidgeHead
from handful.pipeline.fitting import get_stage_priors
from handful.zero_shot.text_classifier import TextClassifier
from handful.zero_shot.text_embedding import embed_descriptions, get_text_aligned_view

# Datasets whose class names are natural language, rather than jargon or labels such as `ok`.
NATURAL_NAME_DATASETS = ("camera-trap", "clothing", "rsscn7", "traffic-signs")
NAME_KINDS = ("real", "half codes", "codes", "shuffled")
CODES = ("A17", "B3", "C22", "D5", "E41", "F9", "G12", "H30", "K8", "M64")


@cache
def embed_codes():
    return embed_descriptions(dict.fromkeys(CODES, "")).vectors


@dataclass(frozen=True)
class ZeroShotDataset:
    """An encoded dataset and the text embeddings of its class names."""

    encoded: EncodedDataset
    names: ClassDescriptions

    @property
    def view(self):
        return get_text_aligned_view(self.encoded.encoder)

    def create_names(self, rows, generator, kind="real", coded_classes=None):
        """Return names of `kind`, one of `NAME_KINDS`, for the classes of `rows`.

        If `coded_classes` is not None, only those classes get codes.
        """
        names = self.names.select_classes(np.unique(self.encoded.images.labels[rows]).tolist())
        vectors = names.vectors.copy()
        count = len(names.classes)
        if kind == "shuffled":  # A derangement: every class gets another's name.
            order = generator.permutation(count)
            vectors[order] = vectors[np.roll(order, 1)]
        elif kind in ("codes", "half codes"):
            if coded_classes is None:
                coded_count = count if kind == "codes" else count // 2
                coded_classes = generator.permutation(names.classes)[:coded_count]
            is_coded = np.isin(names.classes, coded_classes)
            vectors[is_coded] = generator.permutation(embed_codes())[: is_coded.sum()]
        return replace(names, vectors=vectors)

    def sample_mixed_task(self, generator, shots):
        """Sample a task in which at least one class has no examples.

        Return the seen classes' example rows, the query rows, and all classes' example rows.
        """
        examples, queries = self.encoded.sample_task(generator, shots, queries=10)
        ids = self.encoded.images.class_indices
        classes = generator.permutation(np.unique(ids[examples]))
        seen_classes = classes[: generator.integers(1, len(classes))]
        return examples[np.isin(ids[examples], seen_classes)], queries, examples

    def fit(self, examples, names):
        """Fit a classifier to `names` and `examples`, which are row indices or encoded examples."""
        if not isinstance(examples, EncodedExamples):
            examples = self.encoded.images.select_rows(examples)
        encoder = self.encoded.encoder
        request = FitRequest(
            encoder,
            get_stage_priors(encoder),
            KernelRidgeHead(),
            examples.sort_canonically(),
            descriptions=names,
        )
        return TextClassifier.fit(request)[0]


def load_zero_shot_datasets(data_directory, per_class=None, names=FIELD_DATASETS):
    datasets = load_field_datasets(data_directory, "default", per_class, names)
    return {
        name: ZeroShotDataset(
            dataset, embed_descriptions(dict.fromkeys(dataset.images.classes.tolist(), ""))
        )
        for name, dataset in datasets.items()
    }
