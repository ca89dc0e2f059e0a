"""A snapshot of the labelled images, with the features that are available for them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from handful.core.examples import EncodedExamples
from handful.encoders.features import (
    CONTENT_ID_BYTES,
    ContentIds,
    Features,
    ImageFeatures,
    ViewWeights,
)
from handful.labelling.annotations import Annotation
from handful.labelling.pool import ImagePool

# All encoder stages are used once this fraction of the examples, and every class, has their views.
_MIN_ALL_STAGES_FRACTION = 0.8

# By image key: the saved examples that contain the image, and its row among them.
type SavedExampleIndex = Mapping[str, tuple[EncodedExamples, int]]


def compute_signature(
    images: Iterable[tuple[str, str, bool]], named_classes: frozenset[str], metadata_version: int
) -> object:
    """Return a comparable summary of a fit's inputs. `images` are (key, label, has_all_stages)."""
    return frozenset(images), named_classes, metadata_version


class LabelledImage(NamedTuple):
    """An image whose features are in `row` of `saved_examples`, or of the pool if that is None."""

    key: str
    label: str
    saved_examples: EncodedExamples | None
    row: int
    has_all_stages: bool


@dataclass(frozen=True)
class LabelSnapshot:
    """The labelled images that have at least the first encoder stage's views.

    Attributes:
        examples: The images that have a class.
        negatives: The images that belong to no class.
        pending_rows: The pool rows of the images that still lack the later stages' views.
        named_classes: The zero-shot classes, which may have no example.
        metadata_version: Changes with every rename, and with the good class.
    """

    pool: ImagePool
    examples: list[LabelledImage]
    negatives: list[LabelledImage]
    pending_rows: list[int]
    named_classes: frozenset[str] = frozenset()
    metadata_version: int = 0

    @classmethod
    def from_annotations(
        cls, annotations: Mapping[str, Annotation], pool: ImagePool, saved_index: SavedExampleIndex
    ) -> Self:
        examples: list[LabelledImage] = []
        negatives: list[LabelledImage] = []
        for key, annotation in annotations.items():
            if not annotation.is_labelled:
                continue
            if image := locate_image(key, annotation.label, pool, saved_index):
                (examples if annotation.kind == "class" else negatives).append(image)
        pending_rows = [
            image.row
            for image in (*examples, *negatives)
            if not image.has_all_stages and image.row not in pool.errors
        ]
        return cls(pool, examples, negatives, pending_rows)

    @property
    def images(self) -> list[LabelledImage]:
        """The examples, then the negatives."""
        return self.examples + self.negatives

    @property
    def signature(self) -> object:
        """A value that is equal for two snapshots that would give the same model."""
        images = ((image.key, image.label, image.has_all_stages) for image in self.images)
        return compute_signature(images, self.named_classes, self.metadata_version)

    @property
    def classes(self) -> set[str]:
        return {image.label for image in self.examples}

    @property
    def can_use_all_stages(self) -> bool:
        """Whether enough examples have every stage's views to fit the whole cascade."""
        if not self.pending_rows:
            return True
        labels = [image.label for image in self.examples if image.has_all_stages]
        min_count = _MIN_ALL_STAGES_FRACTION * len(self.examples)
        return len(labels) >= min_count and set(labels) == self.classes

    def build_examples(
        self,
        images: list[LabelledImage],
        *,
        all_stages: bool,
        negative_label: str = "",
    ) -> EncodedExamples:
        """Return `images` as encoded examples.

        Args:
            all_stages: Return every stage's views, and omit the images that lack some. Otherwise,
                return the first stage's views of all `images`.
            negative_label: The label of the negative examples.
        """
        selected = [image for image in images if image.has_all_stages or not all_stages]
        views = self.pool.encoder.weights if all_stages else self.pool.first_stage_weights
        paths = []
        digests = []
        for key, _, saved, row, _ in selected:
            # The pool's path takes precedence, since the file may have moved.
            paths.append(self.pool.get_path(key) or (saved.names[row] if saved else ""))
            digests.append(saved.digests[row] if saved else key)
        labels = np.array([image.label or negative_label for image in selected])
        content_ids = {name: self._gather_content_ids(selected, name) for name in views}
        features = ImageFeatures(self._gather_features(selected, views).views, content_ids)
        return EncodedExamples(features, labels, paths, digests)

    def join_first_stage_views(self, images: list[LabelledImage]) -> Features:
        return self.join_views(images, self.pool.first_stage_weights)

    def join_views(self, images: list[LabelledImage], weights: ViewWeights) -> Features:
        """Return the weighted concatenation of the views, [image_count, feature_count]."""
        return self._gather_features(images, weights).concatenate_views(weights)

    def _gather_content_ids(self, images: list[LabelledImage], view: str) -> ContentIds:
        rows = [
            (saved.features if saved else self.pool).content_ids[view][row]
            for _, _, saved, row, _ in images
        ]
        return np.array(rows, np.uint8).reshape(len(images), CONTENT_ID_BYTES)

    def _gather_features(self, images: list[LabelledImage], views: Iterable[str]) -> ImageFeatures:
        pool_views = self.pool.views
        features = {}
        for name in views:
            vectors = [
                (saved.features.views if saved else pool_views)[name][row]
                for _, _, saved, row, _ in images
            ]
            empty = pool_views.get(name, np.empty(0, np.float32))[:0]
            features[name] = np.stack(vectors) if vectors else empty
        return ImageFeatures(features)


def locate_image(
    key: str, label: str, pool: ImagePool, saved_index: SavedExampleIndex
) -> LabelledImage | None:
    """Find the features of image `key` among the saved examples, or else in `pool`."""
    if key in saved_index:
        return LabelledImage(key, label, *saved_index[key], has_all_stages=True)
    row = pool.rows.get(key)
    if row is None:
        return None
    return LabelledImage(key, label, None, row, bool(pool.has_all_stages[row]))
