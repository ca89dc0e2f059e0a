"""A `FeatureSource` that encodes images on demand."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handful.encoders.backends.base import InferenceBackend
from handful.encoders.encoder import Encoder
from handful.encoders.encoding import encode_images
from handful.encoders.features import (
    DEFAULT_VIEW,
    PIXEL_VIEW,
    ContentIds,
    Features,
    ImageFeatures,
    RowIndices,
)
from handful.utils.errors import InputError, format_indented_list


class LazyFeatures:
    """Computes the views of `images` when they are first fetched, and caches them in memory.

    Attributes:
        errors: The error message of each fetched image that is unreadable, by row index.
    """

    def __init__(self, encoder: Encoder, images: Sequence[Any]) -> None:
        self.errors: dict[int, str] = {}
        self._encoder = encoder
        self._images = images
        self._views: dict[str, Features] = {}
        self._content_ids: dict[str, ContentIds] = {}
        self._encoded_masks: dict[tuple[str, ...], NDArray[np.bool_]] = {}

    def __len__(self) -> int:
        return len(self._images)

    def fetch_views(
        self, views: Iterable[str], rows: RowIndices
    ) -> tuple[ImageFeatures, RowIndices]:
        """Return `views` of the readable images among `rows`, and their row indices."""
        views = list(views)
        for backbone_names in self._encoder.get_required_backbones(views):
            self._encode_rows(backbone_names, self._drop_unreadable_rows(rows))
        features = ImageFeatures(self._views, self._content_ids)
        return features.fetch_views(views, self._drop_unreadable_rows(rows))

    def fetch_all_rows(self, views: Iterable[str], description: str) -> ImageFeatures:
        """Return `views` of all images, or raise an error that calls them `description`."""
        features, _ = self.fetch_views(views, np.arange(len(self)))
        if self.errors:
            messages = format_indented_list(self.list_errors())
            raise InputError(f"Cannot read these {description}:{messages}")
        return features

    def list_errors(self) -> list[str]:
        return [self.errors[row] for row in sorted(self.errors)]

    def _drop_unreadable_rows(self, rows: RowIndices) -> RowIndices:
        return rows[~np.isin(rows, list(self.errors))] if self.errors else rows

    def _encode_rows(self, backbone_names: tuple[str, ...], rows: RowIndices) -> None:
        encoder = self._encoder
        is_encoded = self._encoded_masks.setdefault(backbone_names, np.zeros(len(self), bool))
        rows = rows[~is_encoded[rows]]
        if is_encoded.any() and not len(rows):
            return
        backbones = [encoder.load_backbone(name) for name in backbone_names]
        is_later_stage = backbone_names in [stage.backbone_names for stage in encoder.stages[1:]]
        result = encode_images(
            backbones,
            [self._images[row] for row in rows.tolist()],
            encoder.depth_scale,
            use_cache=encoder.use_cache,
            description="Encoding images (second stage)" if is_later_stage else "Encoding images",
        )
        self.errors |= {int(rows[index]): message for index, message in result.errors.items()}
        rows = np.delete(rows, list(result.errors))
        is_encoded[rows] = True
        for name, backbone, features in zip(
            backbone_names, backbones, result.features, strict=True
        ):
            for view, values in self._split_views(name, backbone.backend, features).items():
                store_rows(self._views, view, rows, values, len(self))
                store_rows(self._content_ids, view, rows, result.content_ids, len(self))

    def _split_views(
        self, backbone_name: str, backend: InferenceBackend, features: Features
    ) -> Mapping[str, Features]:
        if backbone_name == PIXEL_VIEW:
            return {PIXEL_VIEW: features}
        if DEFAULT_VIEW in self._encoder.weights:
            return {DEFAULT_VIEW: features}
        names, widths = zip(*backend.views, strict=True)
        blocks = np.split(features, np.cumsum(widths)[:-1], axis=1)
        return dict(zip(names, blocks, strict=True))


def store_rows(
    arrays: dict[str, Any], name: str, rows: RowIndices, values: NDArray[Any], row_count: int
) -> None:
    """Write `values` to `rows` of `arrays[name]`, which is created with `row_count` rows."""
    if name not in arrays and np.array_equal(rows, np.arange(row_count)):
        arrays[name] = values
        return
    if name not in arrays:
        arrays[name] = np.empty((row_count, *values.shape[1:]), values.dtype)
    arrays[name][rows] = values
