"""A labelling session over an image pool.

Annotation updates are thread-safe. A background thread refits the model, predicts and saves.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from handful.data.examples import LabelledFiles
from handful.encoders.encoder import Encoder
from handful.labelling.acquisition import sort_by_uncertainty
from handful.labelling.annotation_state import (
    AnnotationState,
    count_class_labels,
    find_labelled_keys,
)
from handful.labelling.annotations import (
    UNLABELLED,
    Annotation,
    AnnotationChange,
    ChangeSet,
    ClassChange,
)
from handful.labelling.importing import import_examples
from handful.labelling.labelled_set import LabelSnapshot
from handful.labelling.model_repository import ModelRepository
from handful.labelling.model_updater import ModelUpdater
from handful.labelling.pool import ImagePool, lower_thread_priority
from handful.labelling.pool_predictions import PoolPredictions, PoolPredictor
from handful.labelling.spot_check import SpotCheck, SpotCheckRepository
from handful.labelling.stopping import (
    StoppingStatus,
    evaluate_stopping_criterion,
    round_accuracy,
    round_interval,
)
from handful.labelling.store import AnnotationStore
from handful.labelling.store_format import CONFIRMED_LABELS_KEY
from handful.model import Model
from handful.utils.errors import InputError, create_unknown_name_error, to_handful_error
from handful.utils.hardware import get_core_count
from handful.utils.progress import track_progress

logger = logging.getLogger(__name__)

_POLL_INTERVAL = 0.25
# Seconds without a change before the model, which is large, is saved. Labels are stored at once.
_AUTOSAVE_DELAY = 2.0
_PREFETCH_COUNT = 300
_MIN_PATCH_SCORING_SECONDS = 0.5


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limit BLAS to half the cores, since refitting and image selection run concurrently."""
    from threadpoolctl import threadpool_limits  # Imported late, for start-up time.

    return threadpool_limits(max(1, get_core_count() // 2), user_api="blas")


class LabellingSession:
    """Synchronizes the image pool, the annotations and the model.

    Attributes:
        lock: Guards `state` and `store`. No slow operation runs while it is held.
        confirmed_labels: By key, the labels that the user confirmed despite a label issue.
        predictions: The latest predictions; None until a model can be fitted.
        update_seconds: The duration of the last refit and prediction.
        update_error: The error message of the last update; None if it succeeded.
    """

    def __init__(
        self,
        model_directory: Path,
        encoder: Encoder,
        image_paths: Sequence[str],
        examples: LabelledFiles | None = None,
        classes: Sequence[str] = (),
        good_class: str | None = None,
    ) -> None:
        self.lock = threading.RLock()
        self.repository = ModelRepository(model_directory, encoder)
        self.store = AnnotationStore(model_directory)
        try:
            self.state = AnnotationState(self.store)
            self.confirmed_labels = self.store.read_metadata(CONFIRMED_LABELS_KEY) or {}
            self.updater = ModelUpdater(self.repository, self.state, self.lock)
            self._import_inputs(examples or LabelledFiles([], []), classes, good_class)
            self.pool = ImagePool(encoder, image_paths, self._list_unsaved_paths())
            self.spot_checks = SpotCheckRepository(self.store, self.pool)
        except BaseException:
            self.store.close()
            raise
        self.predictor = PoolPredictor(self.pool)
        self.predictions: PoolPredictions | None = None
        self.update_seconds = 0.0
        self.update_error: str | None = None
        self._last_change_time = 0.0
        self._is_stopping = False
        self._update_requested = threading.Event()
        self._predictions_changed = threading.Condition()
        self._thread = threading.Thread(target=self._run_update_loop, daemon=True)

    def start(self) -> None:
        self.pool.start()
        self._thread.start()

    def close(self) -> None:
        self._is_stopping = True
        self._update_requested.set()
        self.predictor.stop()
        self.pool.stop()
        if self._thread.is_alive():
            self._thread.join()
        self.predictor.close()
        with self.lock:
            self.store.close()

    def get_annotations(self) -> dict[str, Annotation]:
        with self.lock:
            return self.state.get_annotations()

    def get_labelled_set(self) -> LabelSnapshot:
        return self.updater.collect_labels(self.pool)

    def get_path(self, key: str) -> str | None:
        """Return the path of image `key`; None unless it is in the pool or has an annotation."""
        with self.lock:
            return self.pool.get_path(key) or self.state.get_path(key)

    def get_good_class(self) -> str | None:
        """Return the current name of the class that passes; None if there are no verdicts."""
        model = self.predictions.model if self.predictions else self.repository.model
        name = self.repository.metadata.good_class
        if model and model.good_class is None:
            return None
        with self.lock:
            if model and name is None:
                name = str(model.good_class)
            for rename in self.updater.list_unapplied_renames():
                source = rename.new if rename.is_undo else rename.old
                target = rename.old if rename.is_undo else rename.new
                if name == source and name not in self.state.classes:
                    name = target
            return name if name in self.state.classes else None

    def assess_progress(self, predictions: PoolPredictions | None) -> StoppingStatus:
        """Evaluate the stopping criterion for `predictions` and the current annotations."""
        annotations = self.get_annotations()
        encoded_rows = self.pool.get_encoded_rows()
        counts = count_class_labels(annotations)
        counts.update(dict.fromkeys(sorted(self.updater.get_named_classes()), 0))
        labelled_count = len(find_labelled_keys(annotations) & encoded_rows.keys())
        return evaluate_stopping_criterion(
            predictions.accuracy_estimate if predictions else None,
            counts,
            len(encoded_rows) + self.pool.unread_count - labelled_count,
            has_good_class=self.get_good_class() is not None,
        )

    def apply_changes(self, changes: ChangeSet) -> ChangeSet:
        """Apply `changes`, write them to disk, and return their inverse."""
        with self.lock:
            changes = self._resolve_class_names(changes)
            paths = {}
            for change in changes.annotations:
                if not (path := self.get_path(change.key)):
                    raise InputError(f"Image {change.key} is not in this session. Reload the page.")
                paths[change.key] = path
            self._last_change_time = time.monotonic()
            return self.state.apply_changes(changes, paths)

    def rename_class(self, old: str, new: str, *, merge: bool = False) -> ChangeSet:
        """Rename class `old`, or with `merge` merge it into `new`. Return the inverse changes."""
        with self.lock:
            changes = self.state.build_rename(old, new, merge=merge)
            is_merge = any(change.merge_target for change in changes.classes)
            leaves_one_class = is_merge and len(self.state.classes) == 2
            if leaves_one_class and self.repository.model and not self.state.count_examples():
                raise InputError("A single class needs examples. Label an image first.")
            undo = self.apply_changes(changes)
        self._update_requested.set()
        return undo

    def confirm_label(self, key: str) -> None:
        """Record that the user has verified the label of `key`, which dismisses its label issue."""
        with self.lock:
            confirmed_labels = self.confirmed_labels | {key: self.state.get_annotation(key).label}
            self.store.write_metadata(CONFIRMED_LABELS_KEY, confirmed_labels)
            self.confirmed_labels = confirmed_labels

    def request_update(self) -> None:
        self._update_requested.set()

    def wait_for_predictions(
        self, condition: Callable[[PoolPredictions], bool], timeout: float
    ) -> None:
        """Block until the predictions meet `condition`, an update fails or `timeout` expires."""
        with self._predictions_changed:
            self._predictions_changed.wait_for(
                lambda: self.update_error or (self.predictions and condition(self.predictions)),
                timeout,
            )

    def get_spot_check(self) -> SpotCheck | None:
        with self.lock:
            return self.spot_checks.get_current(self.state.get_annotations())

    def start_spot_check(self) -> None:
        """Sample a new spot check. Skipped images in the sample become unlabelled again."""
        model, labelled = self.updater.update_model(self.pool)
        if not model:
            raise InputError("A spot check needs predictions. Label images of two classes first.")
        annotations = self.get_annotations()
        check = SpotCheck.from_predictions(self.predictor.predict(model, labelled), annotations)
        skipped_keys = [image.key for image in check.sample if image.key in annotations]
        with self.lock:
            self.apply_changes(
                ChangeSet(
                    [AnnotationChange(key, annotations[key], UNLABELLED) for key in skipped_keys]
                )
            )
            self.spot_checks.replace_current(check)

    def cancel_spot_check(self) -> None:
        """Delete the current spot check. The labels of its sample remain."""
        with self.lock:
            self.spot_checks.replace_current(None)

    def save_model(self) -> tuple[Model, LabelSnapshot] | None:
        """Wait for the labelled images' features, then fit and save. None if labels are too few."""
        pool = self.pool
        pool.wait_for_views(pool.first_stage_weights, np.arange(pool.input_count, len(pool)))
        while True:
            pool.wait_for_views(
                pool.encoder.weights, np.array(self.get_labelled_set().pending_rows, np.intp)
            )
            model, labelled = self.updater.update_model(pool)
            if labelled.pending_rows:
                continue
            if not model:
                return None
            if self.updater.is_saved(labelled) and not self.repository.has_saved:
                return model, labelled
            if self.save_with_estimate(self.predictor.predict(model, labelled)):
                return model, labelled

    def save_with_estimate(self, predictions: PoolPredictions) -> bool:
        """Save the model with the page's accuracy estimate. Return False if it is outdated."""
        model = predictions.model
        status = self.assess_progress(predictions)
        if predictions.accuracy_estimate and status.accuracy and status.interval:
            interval = round_interval(*status.interval)
            model = model.with_accuracy_estimate(round_accuracy(status.accuracy), interval)
        return self.updater.save_model(model, predictions.labelled)

    def _list_unsaved_paths(self) -> list[str]:
        """Return the existing labelled files whose features are not in the saved model."""
        paths = [
            self.state.get_path(key)
            for key, annotation in self.state.get_pending_annotations().items()
            if annotation.is_labelled and key not in self.repository.saved_example_index
        ]
        return [path for path in paths if path and Path(path).is_file()]

    def _import_inputs(
        self, examples: LabelledFiles, classes: Sequence[str], good_class: str | None
    ) -> None:
        self.updater.synchronize_model()
        import_examples(examples, classes, self.state, self.store, self.repository)
        self.updater.synchronize_model()
        aliases = self.repository.metadata.aliases
        if good_class is not None:
            name = self.state.resolve_class_name(good_class)
            name = name if name in self.state.classes else str(aliases.get(name, name))
            if name not in self.state.classes and self.state.count_examples():
                raise create_unknown_name_error("class", good_class, self.state.classes)
            self.state.apply_changes(ChangeSet(classes=[ClassChange(None, name)]), {})
            self.updater.set_good_class(name, is_explicit=True)
        elif examples.paths and len(self.state.classes) == 1 and not self.repository.model:
            self.updater.set_good_class(self.state.classes[0], is_explicit=False)

    def _resolve_class_names(self, changes: ChangeSet) -> ChangeSet:
        """Replace each newly typed class name by the existing class that it spells, if any."""
        names = {
            change.after: self.state.resolve_class_name(change.after)
            for change in changes.classes
            if change.after is not None and change.before is None and change.position is None
        }
        annotations = [
            replace(change, after=replace(change.after, label=names[change.after.label]))
            if change.after.label in names
            else change
            for change in changes.annotations
        ]
        classes = [
            replace(change, after=names[change.after]) if change.after in names else change
            for change in changes.classes
        ]
        return ChangeSet(annotations, classes)

    def _run_update_loop(self) -> None:
        lower_thread_priority()
        inputs: object = None
        with track_progress("", 0):  # Silences the progress of the nested work.
            while not self._is_stopping:
                self._update_requested.clear()
                start_time = time.monotonic()
                try:
                    inputs = self._refit_and_predict(inputs)
                    self.update_error = None
                except Exception as error:
                    update_error = str(to_handful_error(error) or f"Refitting failed: {error!r}")
                    if update_error != self.update_error:
                        logger.warning("%s", update_error)
                    self.update_error = update_error
                model = self.predictions.model if self.predictions else None
                if self.update_error or not (model and self.predictor.find_outdated_rows(model)):
                    # Idling as long as the update took leaves CPU time for encoding and requests.
                    self._update_requested.wait(max(_POLL_INTERVAL, time.monotonic() - start_time))

    def _refit_and_predict(self, previous_inputs: object) -> object:
        """Refit, predict and save as needed. Return a summary of the predictions' inputs."""
        pool = self.pool
        start_time = time.monotonic()
        model, labelled = self.updater.update_model(pool)
        pool.request_all_stages(labelled.pending_rows)
        if model:
            # Scoring for at least as long as the fit took prevents refitting from starving it.
            duration = max(_MIN_PATCH_SCORING_SECONDS, time.monotonic() - start_time)
            self.predictor.update_patch_scores(model, timeout=duration)
        encoded_counts = (
            pool.has_first_stage.sum(),
            pool.has_all_stages.sum(),
            self.predictor.update_count,
        )
        inputs = (id(model), labelled.signature, encoded_counts)
        if inputs != previous_inputs:
            predictions = self.predictor.predict(model, labelled) if model else None
            if predictions:
                predictions.precompute_summaries()
            with self._predictions_changed:
                if not self.predictions or self.predictions.model is not model:
                    self.update_seconds = time.monotonic() - start_time
                self.predictions = predictions
                self._predictions_changed.notify_all()
            self._prefetch_later_stages()
        is_idle = time.monotonic() - self._last_change_time > _AUTOSAVE_DELAY
        is_complete = not labelled.pending_rows and all(
            pool.has_first_stage[row] or row in pool.errors
            for row in range(pool.input_count, len(pool))
        )
        if self.predictions and is_idle and is_complete and not self.updater.is_saved(labelled):
            self.save_with_estimate(self.predictions)
        return inputs

    def _prefetch_later_stages(self) -> None:
        """Queue the later stages for the likely next selections and the provisional images."""
        if not (predictions := self.predictions):
            return
        batch = predictions.batch
        uncertain_indices = sort_by_uncertainty(
            batch, predictions.find_scored_indices(self.get_annotations())
        )
        index_groups = [
            uncertain_indices[:_PREFETCH_COUNT],
            uncertain_indices[batch.provisional[uncertain_indices]],
            np.flatnonzero(~batch.scored),
        ]
        self.pool.prefetch_all_stages(predictions.rows[np.concatenate(index_groups)].tolist())
