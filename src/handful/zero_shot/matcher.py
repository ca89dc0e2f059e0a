"""Computes the match between images and classes from text embeddings, on numpy or in a graph.

Shapes: n images, N classes, T embeddings, D features.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any, Self

import numpy as np

from handful.core.arrays import PER_ROW, BoolArray, FloatArray, IndexArray, split_by_group
from handful.core.class_descriptions import ClassDescriptions
from handful.encoders.features import Features

# Below this cosine an image does not show a negated term. Fitted in
# benchmarks/zero_shot_negation.py.
PRESENCE_THRESHOLD = 0.076


@dataclass(frozen=True)
class TextMatcher:
    """A class's match is the maximum of `embedding @ vector + offset` over its rows.

    A description is a row with offset 0. The complement of a term is a zero vector with offset
    `PRESENCE_THRESHOLD`, so it wins wherever no listed class matches better than that.

    Attributes:
        vectors: [T, D].
        offsets: [T].
        class_indices: The class of each row [T]. Every class has a row.
    """

    vectors: Features
    offsets: Features
    class_indices: IndexArray

    @classmethod
    def from_vectors(cls, vectors: Features) -> Self:
        """Build a matcher with one description for each class."""
        return cls(vectors, np.zeros(len(vectors), np.float32), np.arange(len(vectors)))

    @classmethod
    def from_descriptions(cls, descriptions: ClassDescriptions) -> Self:
        """Build a matcher that resolves merged and negated classes."""
        rows: list[tuple[Features, float, int]] = []
        complements = descriptions.find_complements()
        for index, entry in enumerate(descriptions.entries.values()):
            class_complements = [
                complement for complement in complements if complement.class_index == index
            ]
            replaced = {complement.text for complement in class_complements}
            rows += [
                (vector, 0, index) for text, vector, _ in entry.descriptions if text not in replaced
            ]
            for complement in class_complements:
                if complement.phrase_vector is None:
                    rows.append((np.zeros_like(descriptions.vectors[0]), PRESENCE_THRESHOLD, index))
                else:
                    # Against `a leaf with spots`, this averages two tests: that `a leaf` matches
                    # better, and that `spots` matches below PRESENCE_THRESHOLD.
                    rows.append((complement.phrase_vector / 2, PRESENCE_THRESHOLD / 2, index))
        vectors, offsets, indices = zip(*rows, strict=True)
        return cls(np.array(vectors, np.float32), np.array(offsets, np.float32), np.array(indices))

    @cached_property
    def class_rows(self) -> Sequence[IndexArray]:
        return split_by_group(self.class_indices)

    @property
    def is_plain(self) -> bool:
        """Whether every class has a single description and no complement."""
        is_identity = np.array_equal(self.class_indices, np.arange(len(self.vectors)))
        return is_identity and not self.offsets.any()

    @property
    def has_text(self) -> BoolArray:
        """[N]: False for a class whose match is always 0, such as that of negative examples."""
        return self._reduce_any(self.vectors.any(1) | (self.offsets != 0))

    @property
    def is_complement(self) -> BoolArray:
        """[N]: True for a class whose name or description negates another class."""
        return self._reduce_any(self.offsets != 0)

    def select_classes(self, mask: BoolArray) -> Self:
        rows = mask[self.class_indices]
        indices = (mask.cumsum() - 1)[self.class_indices[rows]]
        return type(self)(self.vectors[rows], self.offsets[rows], indices)

    def compute_matches(self, xp: ModuleType, embeddings: Any) -> Any:
        """Return [n, N] for L2-normalized `embeddings` [n, D]."""
        matches = embeddings @ self.vectors.T
        if self.offsets.any():
            matches = matches + self.offsets
        return compute_group_maxima(xp, matches, self.class_indices)

    def split_uncovered_rows(
        self, embeddings: FloatArray, example_classes: IndexArray
    ) -> tuple[Self, IndexArray]:
        """Give a class of its own to each merged description that no example matches best.

        Returns:
            The matcher with those classes appended, and the original index of each of its classes.
        """
        class_indices, parents = self.class_indices.copy(), list(range(len(self.class_rows)))
        for index in np.unique(example_classes).tolist():
            rows = self.class_rows[index]
            if len(rows) > 1 and not self.offsets[rows].any():
                matches = embeddings[example_classes == index] @ self.vectors[rows].T
                for row in np.delete(rows, matches.argmax(1)):
                    class_indices[row] = len(parents)
                    parents.append(index)
        return replace(self, class_indices=class_indices), np.array(parents)

    def _reduce_any(self, row_mask: BoolArray) -> BoolArray:
        return np.bincount(self.class_indices, row_mask) > 0


def compute_group_maxima(xp: ModuleType, values: Any, group_indices: IndexArray) -> Any:
    """Reduce `values` [n, T] to the maximum of each group of columns, given by `group_indices`."""
    if np.array_equal(group_indices, np.arange(len(group_indices))):
        return values
    groups = split_by_group(group_indices)
    merged = np.flatnonzero(np.bincount(group_indices) > 1)
    maxima = [xp.amax(xp.take(values, groups[index], axis=1), **PER_ROW) for index in merged]
    columns = np.array([group[0] for group in groups])
    columns[merged] = len(group_indices) + np.arange(len(merged))
    return xp.take(xp.concatenate([values, *maxima], axis=1), columns, axis=1)
