"""The current classes and annotations: the saved model's examples, overlaid by pending changes."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from handful.core.examples import MAX_CLASSES
from handful.data.labels import RESERVED_LABELS, compute_spelling_key
from handful.data.text import normalize_name
from handful.labelling.annotations import (
    UNLABELLED,
    Annotation,
    AnnotationChange,
    ChangeSet,
    ClassChange,
    ClassRename,
    ConflictError,
)
from handful.labelling.store import AnnotationEntry, AnnotationStore
from handful.labelling.store_format import (
    CLASSES_KEY,
    MODEL_CLASSES_KEY,
    RENAMES_KEY,
    MetadataKey,
    StoredRename,
)
from handful.utils.errors import InputError

_MAX_CLASS_NAME_LENGTH = 200
# A label table reads these as a missing label.
_RESERVED_NAMES = (*RESERVED_LABELS, "nan", "#n/a", "<na>")


@dataclass(frozen=True)
class AnnotatedExample:
    annotation: Annotation
    path: str


@dataclass(frozen=True)
class ModelAnnotations:
    """A saved model's examples and negatives by key, and its classes, which may have no example."""

    examples: Mapping[str, AnnotatedExample]
    classes: list[str]


class AnnotationState:
    """Every image's annotation, by image key. It is not thread-safe.

    Attributes:
        classes: The class names, in the order of their keyboard shortcuts.
        renames: The class renames that the saved model does not include yet, oldest first.
        revision: A counter that every change increments.
    """

    def __init__(self, store: AnnotationStore) -> None:
        self._store = store
        self._model_directory = store.path.parent.absolute()
        self._entries = store.read_entries()
        self._saved_examples: Mapping[str, AnnotatedExample] = {}
        self.classes = store.read_metadata(CLASSES_KEY) or []
        self.renames = [
            ClassRename(stored.old, stored.new, stored.is_merge, stored.is_undo)
            for stored in store.read_metadata(RENAMES_KEY) or []
        ]
        self.revision = 0

    def get_annotation(self, key: str) -> Annotation:
        if self._is_pending(key):
            return self._entries[key].annotation
        example = self._saved_examples.get(key)
        return example.annotation if example else UNLABELLED

    def get_annotations(self) -> dict[str, Annotation]:
        """Return the annotations of all labelled or skipped images by key, oldest first."""
        sequence_numbers = dict.fromkeys(self._saved_examples, 0)
        sequence_numbers |= {key: entry.sequence_number for key, entry in self._entries.items()}
        return {
            key: annotation
            for key in sorted(sequence_numbers, key=sequence_numbers.__getitem__)
            if (annotation := self.get_annotation(key)) != UNLABELLED
        }

    def get_pending_annotations(self) -> dict[str, Annotation]:
        """Return the annotations that the saved model does not include, by key."""
        return {key: entry.annotation for key, entry in self._entries.items() if entry.is_pending}

    def get_path(self, key: str) -> str | None:
        if key in self._saved_examples:
            return self._saved_examples[key].path
        entry = self._entries.get(key)
        return os.path.normpath(self._model_directory / entry.path) if entry else None

    def count_examples(self) -> Counter[str]:
        """Return the number of examples of each class."""
        return count_class_labels(self.get_annotations())

    def apply_changes(self, changes: ChangeSet, paths: Mapping[str, str]) -> ChangeSet:
        """Write `changes` to the store, then apply them in memory. Return their inverse.

        It is idempotent, so a request can be retried. `paths` has each changed image, by key.

        Raises:
            ConflictError: An annotation or a class no longer has its `before` value.
        """
        classes, class_changes = self._compute_classes(changes.classes)
        annotation_changes = [
            change
            for change in changes.annotations
            if self.get_annotation(change.key) != change.after
        ]
        self._check_conflicts(annotation_changes, classes, paths)
        last_number = max((entry.sequence_number for entry in self._entries.values()), default=0)
        entries = {
            change.key: self._create_entry(change.after, paths[change.key], last_number + 1)
            for change in annotation_changes
        }
        renames = [*self.renames, *filter(None, map(ClassChange.to_rename, class_changes))]
        self._commit_state(entries, classes, {RENAMES_KEY: _serialize_renames(renames)})
        self.renames = renames
        return ChangeSet(annotation_changes, class_changes).build_inverse()

    def build_rename(self, old: str, new: str, *, merge: bool) -> ChangeSet:
        """Return the changes that rename class `old`. If `new` exists, `merge` must be True."""
        if old not in self.classes:
            raise ConflictError(f"Class '{old}' was renamed or removed, so nothing was changed.")
        new = self.resolve_class_name(new, excluded_class=old)
        if new == old:
            return ChangeSet()
        class_change = ClassChange(old, new)
        if new in self.classes:
            if not merge:
                raise ConflictError(f"Class '{new}' already exists, so '{old}' was not renamed.")
            class_change = ClassChange(old, None, merge_target=new)
        before, after = Annotation("class", old), Annotation("class", new)
        keys = [key for key, annotation in self.get_annotations().items() if annotation == before]
        return ChangeSet([AnnotationChange(key, before, after) for key in keys], [class_change])

    def clear_renames(self, count: int) -> None:
        """Remove the first `count` renames, which the saved model now includes."""
        self._store.write_metadata(RENAMES_KEY, _serialize_renames(self.renames[count:]))
        self.renames = self.renames[count:]

    def resolve_class_name(self, text: str, excluded_class: str | None = None) -> str:
        """Return the existing class that `text` spells, or else a valid name for a new class.

        Other spellings of `excluded_class` do not match it, so that a rename can change its case.
        """
        if text in self.classes:
            return text
        name = " ".join(normalize_name(text).split())
        key = compute_spelling_key(name)
        # Single letters that differ in case are distinct classes.
        if len(key) > 1:
            for class_name in self.classes:
                if class_name != excluded_class and compute_spelling_key(class_name) == key:
                    return class_name
        if not key or len(name) > _MAX_CLASS_NAME_LENGTH:
            raise InputError(f"A class name must have 1 to {_MAX_CLASS_NAME_LENGTH} characters.")
        if key in _RESERVED_NAMES:
            raise InputError(
                f"The name '{name}' is reserved: it means \"no class\" in label tables. Choose "
                'another name, or label the image "None of these".'
            )
        return name

    def rebase_on_model(
        self,
        model: ModelAnnotations,
        *,
        is_session_save: bool = False,
    ) -> None:
        """Make `model` the base state, and clear the pending annotations that it includes.

        Args:
            model: The contents of the saved model.
            is_session_save: This session saved the model. An example that the fit dropped as a
                duplicate then becomes pending again. Otherwise, another process saved the model,
                and its removals and new classes are adopted.
        """
        entries = {}
        if is_session_save:
            entries = {
                key: self._create_entry(example.annotation, example.path, 0)
                for key, example in self._saved_examples.items()
                if key not in model.examples and not self._is_pending(key)
            }
        for key, annotation in self.get_pending_annotations().items():
            saved_annotation = (
                model.examples[key].annotation if key in model.examples else UNLABELLED
            )
            if annotation == saved_annotation:
                entries[key] = replace(self._entries[key], is_pending=False)
        self._saved_examples = model.examples

        model_classes = set(model.classes)
        previous_classes = model_classes
        if not is_session_save:
            previous_classes = set(self._store.read_metadata(MODEL_CLASSES_KEY) or ())
        required_classes = self.count_examples().keys() | (model_classes - previous_classes)
        removed_classes = previous_classes - model_classes - required_classes
        classes = [name for name in self.classes if name not in removed_classes]
        self.classes = classes + sorted(required_classes - set(classes))
        self._commit_state(entries, self.classes, {MODEL_CLASSES_KEY: sorted(model_classes)})

    def _is_pending(self, key: str) -> bool:
        return key in self._entries and self._entries[key].is_pending

    def _check_conflicts(
        self, changes: Sequence[AnnotationChange], classes: Sequence[str], paths: Mapping[str, str]
    ) -> None:
        """Raise `ConflictError` if a change is stale, or a label would be outside `classes`."""
        for change in changes:
            if self.get_annotation(change.key) != change.before:
                raise ConflictError(
                    f"{Path(paths[change.key]).name} was changed in another tab or by another "
                    "command. Check its current label."
                )
        annotations = self.get_annotations() | {change.key: change.after for change in changes}
        for label in count_class_labels(annotations).keys() - set(classes):
            if label in self.classes:
                raise ConflictError(f"Class '{label}' still has images, so it was not removed.")
            raise ConflictError(f"Class '{label}' was renamed or removed, so nothing was changed.")

    def _commit_state(
        self,
        entries: dict[str, AnnotationEntry],
        classes: list[str],
        metadata: Mapping[MetadataKey[Any], object],
    ) -> None:
        self._store.write_transaction(entries, {CLASSES_KEY: classes, **metadata})
        self._entries |= entries
        self.classes = classes
        self.revision += 1

    def _compute_classes(self, changes: list[ClassChange]) -> tuple[list[str], list[ClassChange]]:
        """Return the class list after `changes`, and the changes that had an effect."""
        classes = list(self.classes)
        effective_changes = []
        for change in changes:
            if change.after in classes:
                if change.before in classes:
                    raise ConflictError(f"Class '{change.after}' already exists.")
                continue
            if change.before is not None and change.before not in classes:
                continue
            position = len(classes) if change.position is None else change.position
            if change.before is not None:
                position = classes.index(change.before)
                del classes[position]
            if change.after is not None:
                classes.insert(position, change.after)
            effective_changes.append(replace(change, position=position))
        if len(classes) > MAX_CLASSES:
            raise InputError(f"{len(classes):,} classes exceed the limit of {MAX_CLASSES:,}.")
        return classes, effective_changes

    def _create_entry(
        self, annotation: Annotation, path: str, sequence_number: int
    ) -> AnnotationEntry:
        absolute_path = Path(path).absolute()
        if absolute_path.drive != self._model_directory.drive:
            return AnnotationEntry(annotation, str(absolute_path), sequence_number)
        relative_path = os.path.relpath(path, self._model_directory)
        return AnnotationEntry(annotation, relative_path, sequence_number)


def count_class_labels(annotations: Mapping[str, Annotation]) -> Counter[str]:
    """Return the number of `annotations` of each class."""
    return Counter(
        annotation.label for annotation in annotations.values() if annotation.kind == "class"
    )


def find_labelled_keys(annotations: Mapping[str, Annotation]) -> set[str]:
    """Return the keys whose annotation is a class or a negative."""
    return {key for key, annotation in annotations.items() if annotation.is_labelled}


def _serialize_renames(renames: Sequence[ClassRename]) -> list[StoredRename]:
    return [
        StoredRename(rename.old, rename.new, rename.is_merge, rename.is_undo) for rename in renames
    ]
