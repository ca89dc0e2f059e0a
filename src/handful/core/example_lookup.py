"""Recognizes a model's own examples among the images that it predicts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from handful.core.arrays import IndexArray
from handful.core.examples import EncodedExamples
from handful.core.predictions import NEGATIVE_EXAMPLE, NOT_AN_EXAMPLE
from handful.encoders.features import FeatureSource, hash_rows


@dataclass(frozen=True)
class ExampleLookup:
    """Maps an example to its class index, or to NEGATIVE_EXAMPLE.

    Attributes:
        view: The view whose content identifiers are compared.
        class_indices: By content identifier, which is equal for the same pixels in any file; and
            by file digest, which needs no encoder pass.
        has_feature_hashes: Some examples come from a model of format 4 or earlier, and so have the
            hash of their features as their identifier.
    """

    view: str
    class_indices: Mapping[bytes | str, int]
    has_feature_hashes: bool

    @classmethod
    def from_examples(
        cls,
        view: str,
        classes: NDArray[Any],
        examples: EncodedExamples,
        negatives: EncodedExamples | None,
    ) -> Self:
        """Index the examples. An image that is an example of two classes is omitted."""
        index_by_label = {label: index for index, label in enumerate(classes.tolist())}
        groups = [(examples, [index_by_label[label] for label in examples.labels.tolist()])]
        if negatives:
            groups.append((negatives, [NEGATIVE_EXAMPLE] * len(negatives)))
        class_indices: dict[bytes | str, int] = {}
        has_feature_hashes = False
        for group, indices in groups:
            if not group:
                continue
            features = group.features.select_views([view])
            content_ids = features.list_content_ids()
            if features.content_ids and not set(content_ids).isdisjoint(
                hash_rows(features.views[view])
            ):
                has_feature_hashes = True
            for content_id, digest, index in zip(content_ids, group.digests, indices, strict=True):
                keys: list[bytes | str] = [content_id, digest] if digest else [content_id]
                for key in keys:
                    if class_indices.setdefault(key, index) != index:
                        class_indices[key] = NOT_AN_EXAMPLE
        return cls(view, class_indices, has_feature_hashes)

    def find_classes(
        self, images: FeatureSource, rows: IndexArray, digests: Mapping[int, str] | None = None
    ) -> IndexArray:
        """Return an entry for every image, from the content of `rows` and any `digests` by row."""
        result = np.full(len(images), NOT_AN_EXAMPLE)
        look_up = self.class_indices.get
        if self.class_indices and len(rows):
            features, rows = images.fetch_views([self.view], rows)
            result[rows] = [look_up(key, NOT_AN_EXAMPLE) for key in features.list_content_ids()]
            if self.has_feature_hashes:
                hashes = hash_rows(features.views[self.view])
                result[rows] = list(map(look_up, hashes, result[rows]))
        for row, digest in (digests or {}).items():
            result[row] = look_up(digest, result[row])
        return result
