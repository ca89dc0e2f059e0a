"""Image features as named views, and the protocol for computing them lazily."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

type Features = NDArray[np.float32]
# One row of `CONTENT_ID_BYTES` for each image.
type ContentIds = NDArray[np.uint8]
type RowIndices = NDArray[np.intp]
# Maps a view name to its weight in a concatenation of views.
type ViewWeights = Mapping[str, float]

CONTENT_ID_BYTES = 16
# The view name of a single-view encoder.
DEFAULT_VIEW = "features"
# The view that holds the normalized image, for methods that adapt their backbone to the task.
PIXEL_VIEW = "pixels"


def concatenate_weighted_views(
    xp: ModuleType, views: Mapping[str, Any], weights: ViewWeights
) -> Any:
    """Concatenate `views` so that cosine similarity is the weighted mean of their similarities.

    A single view is returned unchanged. `xp` is numpy or the ONNX recorder.
    """
    if len(weights) == 1:
        return views[next(iter(weights))]
    total = sum(weights.values())
    scaled_views = [views[name] * float(weight / total) ** 0.5 for name, weight in weights.items()]
    return xp.concatenate(scaled_views, axis=1)


def hash_rows(rows: Features) -> list[bytes]:
    """Return the content identifiers of the rows of a feature matrix, which have no pixels."""
    return [hashlib.blake2b(row.tobytes(), digest_size=CONTENT_ID_BYTES).digest() for row in rows]


@dataclass(frozen=True)
class ImageFeatures:
    """One array per view: vectors [images, width] or maps [images, channels, height, width].

    It is also a `FeatureSource`, with no read errors.

    Attributes:
        content_ids: For each view, a digest of the pixels that it was computed from. Unlike the
            features, these do not depend on the device, the precision or the weights. Empty for a
            feature matrix.
    """

    views: Mapping[str, Features]
    content_ids: Mapping[str, ContentIds] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.views.values())))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(
            {name: view[rows] for name, view in self.views.items()},
            {name: ids[rows] for name, ids in self.content_ids.items()},
        )

    def select_views(self, names: Iterable[str]) -> Self:
        views = {name: self.views[name] for name in names}
        return type(self)(
            views, {name: ids for name, ids in self.content_ids.items() if name in views}
        )

    def concatenate_views(self, weights: ViewWeights) -> Features:
        """Return the weighted concatenation of the views in `weights`."""
        return concatenate_weighted_views(np, self.views, weights)

    def list_content_ids(self) -> list[bytes]:
        """Return an identifier for each image, which is equal for identical encoder input."""
        view = min(self.views)
        if view not in self.content_ids:
            return hash_rows(self.views[view])
        return [row.tobytes() for row in self.content_ids[view]]

    @property
    def errors(self) -> Mapping[int, str]:
        return {}

    def fetch_views(self, views: Iterable[str], rows: RowIndices) -> tuple[Self, RowIndices]:
        """Return `views` of `rows`, and `rows`. Selecting all rows in order copies nothing."""
        selects_all_rows = len(rows) == len(self) and (np.diff(rows) > 0).all()
        return self.select_views(views)[slice(None) if selects_all_rows else rows], rows

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the rows of `batches`, which must all have the first batch's views."""
        views = {
            name: np.concatenate([batch.views[name] for batch in batches])
            for name in batches[0].views
        }
        content_ids = {
            name: np.concatenate([batch.content_ids[name] for batch in batches])
            for name in views
            if all(name in batch.content_ids for batch in batches)
        }
        return cls(views, content_ids)


class FeatureSource(Protocol):
    """A sequence of images whose views may be computed on demand."""

    @property
    def errors(self) -> Mapping[int, str]:
        """The error message of each fetched image that is unreadable, by row index."""

    def __len__(self) -> int: ...

    def fetch_views(
        self, views: Iterable[str], rows: RowIndices
    ) -> tuple[ImageFeatures, RowIndices]:
        """Return `views` of the readable images among `rows`, and their row indices."""
