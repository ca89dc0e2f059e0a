"""Labelled examples as a model stores them: features and labels, without pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from handful.core.arrays import BoolArray, IndexArray
from handful.encoders.features import PIXEL_VIEW, ImageFeatures, hash_rows
from handful.utils.errors import InputError
from handful.utils.storage import compute_file_digest

MAX_EXAMPLES = 100_000
MAX_CLASSES = 5_000
# The label of negative examples, which are images of none of the classes. It is not a class.
NEGATIVE_LABEL = "unknown"


def compute_example_digest(path: str) -> str:
    return compute_file_digest(path)[:32]


def check_size_limits(labels: Sequence[Any] | NDArray[Any]) -> None:
    if len(labels) > MAX_EXAMPLES:
        raise InputError(f"{len(labels):,} examples exceed the limit of {MAX_EXAMPLES:,}.")
    if (class_count := len(set(labels))) > MAX_CLASSES:
        raise InputError(f"{class_count:,} classes exceed the limit of {MAX_CLASSES:,}.")


@dataclass(frozen=True)
class EncodedExamples:
    """Features with their labels and sources.

    Attributes:
        names: Each example's path, or `example N` for an image that was passed in memory.
        digests: Each example's file digest; empty if it had no file.
    """

    features: ImageFeatures
    labels: NDArray[Any]
    names: list[str]
    digests: list[str]

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def classes(self) -> NDArray[Any]:
        return np.unique(self.labels)

    @cached_property
    def class_indices(self) -> IndexArray:
        return self.classes.searchsorted(self.labels)

    @cached_property
    def content_ids(self) -> list[bytes]:
        """An identifier for each example that is equal for equal pixels."""
        return self.features.list_content_ids()

    @property
    def paths(self) -> list[str]:
        return [name for name, digest in zip(self.names, self.digests, strict=True) if digest]

    def find_unchanged_file(self, row: int) -> str | None:
        """Return the path of example `row` if that file still has its recorded digest."""
        path, digest = self.names[row], self.digests[row]
        if digest and Path(path).is_file() and compute_example_digest(path) == digest:
            return path
        return None

    def select_rows(self, rows: IndexArray | Sequence[int]) -> Self:
        rows = np.asarray(rows, np.intp)
        names = [self.names[row] for row in rows]
        digests = [self.digests[row] for row in rows]
        return type(self)(self.features[rows], self.labels[rows], names, digests)

    def sort_canonically(self) -> Self:
        """Return the examples in an order that does not depend on their input order.

        Each class is sorted along one fixed random direction. Unlike a hash, that gives the same
        order on a processor that rounds the features differently.
        """
        if not len(self):
            return self
        view = self.features.views[min(self.features.views.keys() - {PIXEL_VIEW})]
        vectors = view.reshape(len(self), -1)
        direction = np.random.RandomState(0).randn(vectors.shape[1]).astype(np.float32)
        return self.select_rows(np.lexsort(((vectors * direction).sum(1), self.class_indices)))

    def drop_duplicates(self) -> Self:
        """Keep only the first of the identical images in each class."""
        first_rows: dict[tuple[int, bytes], int] = {}
        for row, key in enumerate(zip(self.class_indices.tolist(), self.content_ids, strict=True)):
            first_rows.setdefault(key, row)
        return self.select_rows(list(first_rows.values()))

    def match_examples(self, others: Self) -> BoolArray:
        """Return a mask of the examples with the same file content or pixels as one of `others`."""
        keys = {*filter(None, others.digests), *others.content_ids}
        # An example from a model of format 4 or earlier has the hash of its features as its id.
        keys.update(hash_rows(others.features.views[min(others.features.views)]))
        pairs = zip(self.digests, self.content_ids, strict=True)
        return np.array(
            [digest in keys or content_id in keys for digest, content_id in pairs], bool
        )

    def exclude_examples(self, others: Self) -> Self:
        return self.select_rows(np.flatnonzero(~self.match_examples(others)))

    def merge_examples(self, new_examples: Self) -> Self:
        """Append `new_examples`. An image that is already present takes its new label."""
        return self.exclude_examples(new_examples).concatenate(new_examples)

    def concatenate(self, others: Self | None) -> Self:
        if not others:
            return self
        labels = np.array(self.labels.tolist() + others.labels.tolist())
        features = ImageFeatures.concatenate([self.features, others.features])
        return type(self)(
            features, labels, self.names + others.names, self.digests + others.digests
        )
