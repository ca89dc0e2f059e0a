"""Keeps a session's labels and its saved model consistent, in both directions."""

import threading
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from handful.core.examples import NEGATIVE_LABEL
from handful.core.predictor import FitRequest
from handful.heads.kernel_ridge import KernelRidgeHead
from handful.labelling.annotation_state import AnnotationState
from handful.labelling.annotations import ClassRename
from handful.labelling.labelled_set import LabelSnapshot, compute_signature
from handful.labelling.model_repository import ModelRepository
from handful.labelling.pool import ImagePool
from handful.model import Model
from handful.pipeline.fitting import fit_encoded_examples
from handful.registry import DEFAULT_METHOD, MethodChoice


class ModelUpdater:
    """Fits models to the session's annotations, saves them, and follows other commands' changes.

    It is thread-safe.

    Attributes:
        allows_single_class: Fit a new model even if only one class has examples. Otherwise, the
            first label of every session would start anomaly detection.
    """

    def __init__(
        self,
        repository: ModelRepository,
        state: AnnotationState,
        state_lock: AbstractContextManager[Any],
    ) -> None:
        self._repository = repository
        self._state = state
        self._state_lock = state_lock
        self._lock = threading.RLock()
        self.allows_single_class = False
        # How many of the session's renames the repository's metadata includes.
        self._applied_rename_count = 0
        # Increases with every rename or other change of the metadata.
        self._metadata_version = 0
        self._latest_fit: tuple[object, Model] | None = None
        self._saved_signature: object = None

    def list_unapplied_renames(self) -> list[ClassRename]:
        with self._state_lock:
            return self._state.renames[self._applied_rename_count :]

    def get_named_classes(self) -> frozenset[str]:
        with self._state_lock:
            return self._repository.metadata.named_classes & {*self._state.classes}

    def collect_labels(self, pool: ImagePool) -> LabelSnapshot:
        with self._state_lock:
            annotations = self._state.get_annotations()
            named_classes = self.get_named_classes()
            version = self._metadata_version + len(self.list_unapplied_renames())
        labelled = LabelSnapshot.from_annotations(
            annotations, pool, self._repository.saved_example_index
        )
        return replace(labelled, named_classes=named_classes, metadata_version=version)

    def is_saved(self, labelled: LabelSnapshot) -> bool:
        return labelled.signature == self._saved_signature

    def set_good_class(self, name: str, *, is_explicit: bool) -> None:
        with self._lock:
            if name != self._repository.metadata.good_class:
                self._metadata_version += 1
            self._repository.set_good_class(name, is_explicit=is_explicit)
            self.allows_single_class = True

    def synchronize_model(self) -> None:
        """Load other commands' changes into the annotations, and apply renames to the metadata."""
        with self._lock:
            repository = self._repository
            if (saved_annotations := repository.read_if_changed()) is not None:
                assert repository.model
                with self._state_lock:
                    self._state.rebase_on_model(saved_annotations)
                    self._applied_rename_count = 0
                entries = (
                    (key, example.annotation.label, True)
                    for key, example in saved_annotations.examples.items()
                )
                self._saved_signature = compute_signature(
                    entries, repository.metadata.named_classes, self._metadata_version
                )
                self._latest_fit = (self._saved_signature, repository.model)
            for rename in self.list_unapplied_renames():
                repository.apply_rename(rename)
                with self._state_lock:
                    self._applied_rename_count += 1
                    self._metadata_version += 1

    def update_model(self, pool: ImagePool) -> tuple[Model | None, LabelSnapshot]:
        """Return a model of the current labels, or None if they are too few; and those labels."""
        with self._lock:
            while True:
                self.synchronize_model()
                labelled = self.collect_labels(pool)
                if labelled.metadata_version == self._metadata_version:  # No concurrent rename.
                    break
            is_outdated = not self._latest_fit or self._latest_fit[0] != labelled.signature
            # Anomaly detection is too slow to refit for each batch of encoded examples.
            has_good_class = self._repository.metadata.good_class is not None
            if is_outdated and (labelled.can_use_all_stages or not has_good_class):
                model = self._fit_model(labelled)
                self._latest_fit = (labelled.signature, model) if model else None
            return self._latest_fit[1] if self._latest_fit else None, labelled

    def save_model(self, model: Model, labelled: LabelSnapshot) -> bool:
        """Save `model`. Return False if the labels or the saved model changed since its fit."""
        with self._lock, self._repository.acquire_lock() as is_unchanged:
            if (
                not is_unchanged
                or self.collect_labels(labelled.pool).signature != labelled.signature
            ):
                return False
            saved_model = self._repository.model
            is_saved = self.is_saved(labelled)
            if is_saved and saved_model and saved_model.report == model.report:
                return True
            # `undo` restores the model from before the session, not that of the last autosave.
            saved_annotations = self._repository.save_model(
                model, amend=is_saved or self._repository.has_saved
            )
            with self._state_lock:
                self._state.clear_renames(self._applied_rename_count)
                self._applied_rename_count = 0
                self._state.rebase_on_model(saved_annotations, is_session_save=True)
            self._saved_signature = labelled.signature
            return True

    def _fit_model(self, labelled: LabelSnapshot) -> Model | None:
        repository = self._repository
        is_plain_classifier = not labelled.named_classes and repository.metadata.good_class is None
        if is_plain_classifier and len(labelled.classes) > 1 and not labelled.can_use_all_stages:
            return _fit_provisional_model(labelled)
        examples = labelled.build_examples(labelled.examples, all_stages=True)
        classes = {*examples.labels.tolist(), *labelled.named_classes}
        # A single class is the good class, which a defect class must never become.
        can_be_good_class = repository.metadata.good_class in (None, *classes) and len(examples) > 0
        allows_single_class = self.allows_single_class or repository.model is not None
        if len(classes) < (1 if allows_single_class and can_be_good_class else 2):
            return None
        negatives = labelled.build_examples(
            labelled.negatives, all_stages=True, negative_label=NEGATIVE_LABEL
        )
        return repository.fit_model(examples, negatives, labelled.named_classes)


def _fit_provisional_model(labelled: LabelSnapshot) -> Model:
    """Fit to the first stage's views, while many examples lack the others. It is never saved."""
    examples = labelled.build_examples(labelled.examples, all_stages=False)
    negatives = labelled.build_examples(
        labelled.negatives, all_stages=False, negative_label=NEGATIVE_LABEL
    )
    pool = labelled.pool
    request = FitRequest(
        pool.encoder, [pool.first_stage_weights], KernelRidgeHead(), examples, negatives
    )
    return fit_encoded_examples(request, MethodChoice.from_string(DEFAULT_METHOD))
