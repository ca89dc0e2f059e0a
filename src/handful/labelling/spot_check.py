"""Spot checks: accuracy estimates from a random sample that the user labels blind."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from handful.classification.accuracy_estimation import compute_wilson_interval
from handful.labelling.annotation_state import find_labelled_keys
from handful.labelling.annotations import UNLABELLED, Annotation
from handful.labelling.pool import ImagePool, compute_file_signature
from handful.labelling.pool_predictions import PoolPredictions
from handful.labelling.stopping import TARGET_ACCURACY
from handful.labelling.store import AnnotationStore
from handful.labelling.store_format import (
    LEGACY_SPOT_CHECK_KEY,
    SPOT_CHECKS_KEY,
    StoredSampledPrediction,
    StoredSpotCheck,
)
from handful.utils.errors import InputError

_SAMPLE_SIZE = 40
_MAX_STORED_CHECKS = 10
_MAX_EXAMPLE_KEYS_PER_CLASS = 9


@dataclass(frozen=True)
class SampledPrediction:
    """An image of a spot check, and its prediction at the time of sampling.

    Attributes:
        label: The predicted class; the good class for a reject of no named class.
        verdict: None if the model had no good class.
    """

    key: str
    label: str
    unknown: bool
    verdict: str | None = None

    def is_correct(self, annotation: Annotation, current_label: str) -> bool:
        """Compare with `annotation`, where `current_label` is `label` after any renames.

        A skipped image counts as incorrect.
        """
        if annotation.kind == "negative":
            return self.unknown or self.verdict == "reject"
        if annotation.kind != "class":
            return False
        if self.unknown and self.verdict is not None:  # Any defect class confirms this reject.
            return annotation.label != current_label
        return annotation.label == current_label


@dataclass(frozen=True)
class SpotCheckResult:
    """The outcome of a completed spot check.

    Attributes:
        correct_count: The number of correct predictions in the sample.
        labelled_count: The number of labelled images at the time of sampling.
        accuracy, interval: The estimate for the whole pool, including the user's labels.
    """

    correct_count: int
    sample_size: int
    labelled_count: int
    accuracy: float
    interval: tuple[float, float]

    @property
    def may_stop(self) -> bool:
        return self.accuracy >= TARGET_ACCURACY


@dataclass(frozen=True)
class SpotCheck:
    """A uniform sample of the unlabelled images.

    Attributes:
        labelled_count, unlabelled_count: The pool's image counts at the time of sampling.
        example_keys_by_class: A few examples of each class, which identify it after a rename.
        pool_signatures: The file signatures of the pool. None in stores of release 0.5 and earlier.
    """

    sample: list[SampledPrediction]
    labelled_count: int
    unlabelled_count: int
    example_keys_by_class: dict[str, list[str]]
    pool_signatures: list[str] | None = None

    @classmethod
    def from_predictions(
        cls, predictions: PoolPredictions, annotations: Mapping[str, Annotation]
    ) -> Self:
        """Sample the `predictions` of the images that `annotations` leave unlabelled."""
        pool = predictions.labelled.pool
        labelled_keys = find_labelled_keys(annotations)
        population = predictions.find_scored_indices(excluded_keys=labelled_keys)
        labelled_count = len(labelled_keys & predictions.index_by_key.keys())
        # Images are encoded in random order, so the encoded ones represent the unread ones.
        unlabelled_count = len(predictions.keys) - labelled_count + pool.unread_count
        if not unlabelled_count:
            raise InputError("All images are labelled, so there is no prediction to check.")
        scorable_count = unlabelled_count - len(pool.errors)
        if len(population) < max(1, min(_SAMPLE_SIZE, scorable_count)):
            raise InputError("Too few images have a prediction yet. Try again in a moment.")
        sample = []
        for index in np.random.default_rng().permutation(population)[:_SAMPLE_SIZE].tolist():
            prediction = predictions.by_index[index]
            is_unnamed_reject = prediction.unknown and prediction.verdict
            label = predictions.model.good_class if is_unnamed_reject else prediction.label
            key = predictions.keys[index]
            sample.append(
                SampledPrediction(key, str(label), prediction.unknown, prediction.verdict)
            )
        example_keys: dict[str, list[str]] = {}
        for example in predictions.labelled.examples:
            keys = example_keys.setdefault(example.label, [])
            # The oldest examples, and the latest one.
            keys[_MAX_EXAMPLE_KEYS_PER_CLASS - 1 :] = [example.key]
        return cls(sample, labelled_count, unlabelled_count, example_keys)

    @classmethod
    def from_stored(cls, stored: StoredSpotCheck) -> Self:
        return cls(
            [SampledPrediction(p.key, p.label, p.unknown, p.verdict) for p in stored.sample],
            stored.labelled_count,
            stored.unlabelled_count,
            stored.example_keys_by_class,
            stored.pool_signatures,
        )

    def to_stored(self) -> StoredSpotCheck:
        return StoredSpotCheck(
            [StoredSampledPrediction(p.key, p.label, p.unknown, p.verdict) for p in self.sample],
            self.labelled_count,
            self.unlabelled_count,
            self.example_keys_by_class,
            self.pool_signatures,
        )

    def list_remaining_keys(self, annotations: Mapping[str, Annotation]) -> list[str]:
        return [image.key for image in self.sample if image.key not in annotations]

    def count_correct(self, annotations: Mapping[str, Annotation], classes: Sequence[str]) -> int:
        def get_current_label(label: str) -> str:
            keys = self.example_keys_by_class.get(label, ())
            votes = Counter(annotations.get(key, UNLABELLED).label for key in keys)
            return label if label in classes or not votes else votes.most_common(1)[0][0]

        return sum(
            image.is_correct(annotations.get(image.key, UNLABELLED), get_current_label(image.label))
            for image in self.sample
        )

    def compute_result(
        self, annotations: Mapping[str, Annotation], classes: Sequence[str]
    ) -> SpotCheckResult:
        """Estimate the whole pool's accuracy from the sample, with a 95% Wilson interval."""
        correct_count = self.count_correct(annotations, classes)
        sample_size = len(self.sample)
        sample_accuracy = correct_count / sample_size
        bounds = compute_wilson_interval(sample_accuracy, sample_size)
        if sample_size == self.unlabelled_count:  # The sample is the whole population.
            bounds = (sample_accuracy, sample_accuracy)
        image_count = self.labelled_count + self.unlabelled_count
        accuracy, lower_bound, upper_bound = (
            (self.labelled_count + fraction * self.unlabelled_count) / image_count
            for fraction in (sample_accuracy, *bounds)
        )
        return SpotCheckResult(
            correct_count, sample_size, self.labelled_count, accuracy, (lower_bound, upper_bound)
        )


class SpotCheckRepository:
    """The stored spot checks of a model. At most one applies to the session's image pool.

    It is not thread-safe: callers hold the session's lock.
    """

    def __init__(self, store: AnnotationStore, pool: ImagePool) -> None:
        self._store = store
        self._pool = pool
        stored_checks = store.read_metadata(SPOT_CHECKS_KEY)
        if stored_checks is None:
            legacy_check = store.read_metadata(LEGACY_SPOT_CHECK_KEY)
            stored_checks = [legacy_check] if legacy_check else []
        self._checks = [SpotCheck.from_stored(stored) for stored in stored_checks]

    def get_current(self, annotations: Mapping[str, Annotation]) -> SpotCheck | None:
        """Return this pool's check, without the unlabelled images whose files are missing."""
        if not (check := self._find_stored_check()):
            return None
        encoded_rows = self._pool.get_encoded_rows()
        unlabelled_keys = {image.key for image in check.sample} - find_labelled_keys(annotations)
        is_encoding = self._pool.unread_count and not self._pool.failure
        if is_encoding and not unlabelled_keys <= encoded_rows.keys():
            return None
        missing_keys = {
            key for key in unlabelled_keys if not self._is_available(encoded_rows.get(key))
        }
        sample = [image for image in check.sample if image.key not in missing_keys]
        unlabelled_count = check.unlabelled_count - len(missing_keys)
        return replace(check, sample=sample, unlabelled_count=unlabelled_count) if sample else None

    def replace_current(self, check: SpotCheck | None) -> None:
        """Store `check` as this pool's; None deletes it. Other pools' checks are unaffected."""
        current = self._find_stored_check()
        checks = [other for other in self._checks if other is not current]
        if check:
            checks.append(replace(check, pool_signatures=sorted(set(self._pool.file_signatures))))
        checks = checks[-_MAX_STORED_CHECKS:]
        self._store.write_metadata(SPOT_CHECKS_KEY, list(map(SpotCheck.to_stored, checks)))
        self._checks = checks
        self.__dict__.pop("_checks_covering_pool", None)  # Invalidates the cached property.

    @cached_property
    def _checks_covering_pool(self) -> list[SpotCheck]:
        """The checks that were sampled from a superset of the pool's files."""
        return [
            check
            for check in self._checks
            if check.pool_signatures is None
            or set(check.pool_signatures).issuperset(self._pool.file_signatures)
        ]

    def _find_stored_check(self) -> SpotCheck | None:
        """Return the latest check that covers the pool and has at least half its sample in it."""
        for check in reversed(self._checks_covering_pool):
            encoded_rows = self._pool.get_encoded_rows()
            original_size = check.labelled_count + check.unlabelled_count
            has_grown = check.pool_signatures is None and len(encoded_rows) > original_size
            present_count = sum(image.key in encoded_rows for image in check.sample)
            if 2 * present_count >= len(check.sample) and not has_grown:
                return check
        return None

    def _is_available(self, row: int | None) -> bool:
        if row is None or not Path(path := self._pool.paths[row]).is_file():
            return False
        return compute_file_signature(path) == self._pool.file_signatures[row]
