"""The anomaly detector: how far an image departs from good examples, and where.

Parts that a fixed camera sees are compared patch by patch. Where the examples' patches vary too
much for that, as with ordinary photos, global image features are compared instead.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Self

import numpy as np

from handful.anomaly.defects import MAX_DEFECT_COUNT, PATCHES_PER_DEFECT, DefectExamples
from handful.anomaly.export import record_patch_score
from handful.anomaly.memory_bank import MemoryBank
from handful.anomaly.patch_store import PatchStore
from handful.anomaly.patches import (
    ImagePatches,
    PatchEncoder,
    copy_runtime_options,
    raise_read_errors,
)
from handful.anomaly.quantization import QuantizedPatches, sample_rows
from handful.anomaly.scoring import (
    HeldOutAnomalyScores,
    average_top_distances,
    compute_global_distance,
    cross_validate_detector,
)
from handful.anomaly.threshold import (
    DEFAULT_FALSE_POSITIVE_RATE,
    MIN_HELD_OUT_COUNT,
    ONE_EXAMPLE_PATCH_SCORE,
    PRIOR_RELATIVE_STD,
    AnomalyThreshold,
)
from handful.core.arrays import IndexArray, Tensor, ViewTensors, l2_normalize, normalize_features
from handful.core.examples import EncodedExamples
from handful.core.forward import ForwardContext, PatchLoader, PatchScore, PatchScorer
from handful.data.images.preprocessing import Preprocessing
from handful.encoders.encoder import Encoder
from handful.encoders.features import Features, ViewWeights, concatenate_weighted_views
from handful.utils.errors import InputError, UnreadableImage, format_indented_list

# An example is an outlier this many robust standard deviations above the median log score.
_OUTLIER_DEVIATIONS = 3
_STD_PER_MEDIAN_DEVIATION = 1.48
_MIN_SCORE = 1e-12


@dataclass(frozen=True)
class AnomalyDetector(PatchScorer):
    """Scores images against good examples.

    Attributes:
        bank_rows: The rows of the store's patches that are in `bank`.
        global_features: The complete examples' views, joined by `view_weights` and normalized.
        global_weight: The weight of the global distance; the patch score has the remainder.
        threshold, patch_threshold: For the combined score, and for the patch score alone.
    """

    patch_encoder: PatchEncoder
    store: PatchStore
    bank_rows: IndexArray
    bank: MemoryBank
    view_weights: ViewWeights
    global_features: Features
    global_weight: float
    held_out: HeldOutAnomalyScores
    false_positive_rate: float
    threshold: AnomalyThreshold
    patch_threshold: AnomalyThreshold
    defects: DefectExamples

    @classmethod
    def fit(
        cls,
        examples: EncodedExamples,
        encoder: Encoder,
        images: Mapping[bytes, Any],
        previous: Self | None = None,
    ) -> Self:
        """Fit to good `examples`, whose patches come from `previous`, `images` or their files."""
        keys = examples.content_ids
        # A detector that was saved without a Gaussian is refitted, and gains one if it can.
        if previous and previous.bank.gaussian and previous.store.content_ids == set(keys):
            return previous
        store = previous.store if previous else PatchStore()
        sources = _find_images(examples, images, skipped=store.complete.keys())
        available = [image for image in sources.values() if image is not None]
        stored_keys = store.content_ids
        missing = [
            name
            for name, key in zip(examples.names, keys, strict=True)
            if sources[key] is None and key not in stored_keys
        ]
        if missing or not (available or store.complete.keys() & sources.keys()):
            raise InputError(
                "Anomaly detection needs the files of the good examples, but these have been moved "
                f"or changed:{format_indented_list(missing or examples.names)}\nRestore them, add "
                "them again from their new paths, or remove them from the model."
            )
        if previous:
            previous = previous.map_encoder(lambda other: copy_runtime_options(other, encoder))
            patch_encoder = previous.patch_encoder
        else:
            patch_encoder = PatchEncoder.from_examples(available, encoder)
        store = store.update_examples(sources, patch_encoder)
        row_by_key = {key: row for row, key in enumerate(keys)}
        complete = examples.features[[row_by_key[key] for key in store.complete]]
        global_features = normalize_features(
            complete.concatenate_views(encoder.weights), np.float32
        )
        bank_rows = store.select_bank_rows()
        global_weight, held_out, gaussian = cross_validate_detector(
            store, bank_rows, global_features.astype(np.float32)
        )
        rate = previous.false_positive_rate if previous else DEFAULT_FALSE_POSITIVE_RATE
        return cls(
            patch_encoder=patch_encoder,
            store=store,
            bank_rows=bank_rows,
            bank=MemoryBank(store.concatenate_patches()[bank_rows], gaussian),
            view_weights=encoder.weights,
            global_features=global_features.astype(np.float32),
            global_weight=global_weight,
            held_out=held_out,
            false_positive_rate=rate,
            threshold=AnomalyThreshold.fit(held_out.combined, rate),
            patch_threshold=AnomalyThreshold.fit(
                held_out.patch_scores, DEFAULT_FALSE_POSITIVE_RATE, ONE_EXAMPLE_PATCH_SCORE
            ),
            defects=previous.defects if previous else DefectExamples(),
        )

    def with_defects(self, defects: EncodedExamples, images: Mapping[bytes, Any]) -> Self:
        """Score a sample of the defect examples. One whose image is not available is skipped."""
        defects = defects.select_rows(sample_rows(len(defects), MAX_DEFECT_COUNT))
        keys = defects.content_ids
        scores = np.zeros(len(keys))
        if self.global_weight and keys:
            scores += self.global_weight * self._score_globally(np, defects.features.views)[:, 0]
        if not self.uses_patches:
            return replace(self, defects=DefectExamples({}, scores.tolist()))

        def select_patches(patches: ImagePatches) -> QuantizedPatches:
            return patches.rows[self.bank.find_farthest_rows(patches.rows, PATCHES_PER_DEFECT)]

        stored = dict(self.defects.patches)
        sources = _find_images(defects, images, skipped=stored.keys())
        if new_images := {key: image for key, image in sources.items() if image is not None}:
            selected = self.patch_encoder.map_images(
                select_patches, list(new_images.values()), "Encoding defect examples"
            )
            stored |= zip(new_images, raise_read_errors(selected), strict=True)
        patches = {key: stored[key] for key in keys if key in stored}
        scores = scores[[key in stored for key in keys]]
        distances = map(self.bank.compute_distances, patches.values())
        scores += (1 - self.global_weight) * np.array(list(map(average_top_distances, distances)))
        return replace(self, defects=DefectExamples(patches, scores.tolist()))

    def with_false_positive_rate(self, rate: float) -> Self:
        """Return a copy whose threshold rejects this fraction of good images."""
        if rate == self.false_positive_rate:
            return self
        threshold = AnomalyThreshold.fit(self.held_out.combined, rate)
        return replace(self, false_positive_rate=rate, threshold=threshold)

    def map_encoder(self, transform: Callable[[Encoder], Encoder]) -> Self:
        encoder = transform(self.patch_encoder.encoder)
        return replace(self, patch_encoder=replace(self.patch_encoder, encoder=encoder))

    @property
    def uses_patches(self) -> bool:
        return self.global_weight < 1

    @property
    def has_enough_examples(self) -> bool:
        """Whether the threshold rests mainly on held-out scores, and not on its prior."""
        return len(self.held_out.combined) >= MIN_HELD_OUT_COUNT

    @property
    def score_version(self) -> object:
        return self.bank

    @property
    def tile_preprocessing(self) -> Preprocessing:
        return self.patch_encoder.backbone.preprocessing

    @property
    def input_size(self) -> tuple[int, int]:
        row_count, column_count = self.patch_encoder.example_grid
        return row_count * self.tile_preprocessing.size, column_count * self.tile_preprocessing.size

    def compute_scores(self, context: ForwardContext) -> Tensor:
        """Return the anomaly scores [n, 1]."""
        terms = []
        if self.uses_patches:
            terms.append((1 - self.global_weight) * context.get_patch_scores(self))
        if self.global_weight:
            distances = context.map_views(
                self.view_weights, lambda views: self._score_globally(context.xp, views)
            )
            terms.append(self.global_weight * distances)
        return sum(terms[1:], terms[0])

    def compute_patch_scores(
        self, images: Sequence[Any], load_patches: PatchLoader | None = None
    ) -> Iterator[PatchScore | UnreadableImage]:
        def score_patches(patches: ImagePatches) -> PatchScore:
            distances = patches.arrange_as_map(self.bank.compute_distances(patches.features))
            return PatchScore(average_top_distances(distances), self._compute_heat_map(distances))

        self.bank.compute_distances(self.bank.patches[:1])  # Opens the session before the threads.
        return self.patch_encoder.map_images(score_patches, images, "Scoring patches", load_patches)

    def record_patch_score(self, image: Tensor) -> Tensor:
        return record_patch_score(image, self.patch_encoder, self.bank)

    def estimate_balanced_accuracy(self) -> float | None:
        """Estimate the detector's own accuracy on good images and on defects like the examples."""
        recall = self.defects.compute_recall(self.threshold)
        if recall is None or not self.has_enough_examples:
            return None
        return (recall + 1 - self.false_positive_rate) / 2

    def find_outliers(self, examples: EncodedExamples) -> list[str]:
        """Return the names of the good examples whose held-out score is far above the others'."""
        if not self.has_enough_examples:
            return []
        log_scores = np.log(np.maximum(self.held_out.combined, _MIN_SCORE))
        deviations = log_scores - np.median(log_scores)
        std = max(_STD_PER_MEDIAN_DEVIATION * np.median(np.abs(deviations)), PRIOR_RELATIVE_STD)
        keys = list(self.store.complete)
        names = dict(zip(examples.content_ids, examples.names, strict=True))
        indices = np.flatnonzero(deviations > _OUTLIER_DEVIATIONS * std)
        return [names[keys[self.held_out.rows[index]]] for index in indices]

    def _score_globally(self, xp: ModuleType, views: ViewTensors) -> Tensor:
        width = self.global_features.shape[1]
        queries = l2_normalize(
            xp, concatenate_weighted_views(xp, views, self.view_weights).reshape(-1, width)
        )
        return compute_global_distance(xp, queries, self.global_features)

    def _compute_heat_map(self, distances: Features) -> Features:
        """Map a typical good score to 0 and the default threshold to 0.5, clipped to [0, 1]."""
        threshold = self.patch_threshold
        span = 2 * max(threshold.value - threshold.mean, threshold.mean * threshold.relative_std)
        return ((distances - threshold.mean) / span).clip(0, 1).astype(np.float16)


def _find_images(
    examples: EncodedExamples, images: Mapping[bytes, Any], skipped: Collection[bytes]
) -> dict[bytes, Any]:
    """Return each example's image or unchanged file by identifier; None if missing or skipped."""
    sources: dict[bytes, Any] = {}
    for row, key in enumerate(examples.content_ids):
        if key in skipped:
            sources[key] = None
        else:
            sources[key] = images[key] if key in images else examples.find_unchanged_file(row)
    return sources
