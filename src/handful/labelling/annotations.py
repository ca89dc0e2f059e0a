"""Annotations of images, and invertible changes to annotations and classes."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from handful.utils.errors import InputError

type AnnotationKind = Literal["unlabelled", "class", "negative", "skipped"]


@dataclass(frozen=True)
class Annotation:
    """The user's annotation of one image.

    Attributes:
        kind: `negative` means that the image belongs to none of the classes.
        label: The class name if `kind` is `class`, and otherwise empty.
    """

    kind: AnnotationKind
    label: str = ""

    @property
    def is_labelled(self) -> bool:
        return self.kind in ("class", "negative")


UNLABELLED = Annotation("unlabelled")
NEGATIVE_ANNOTATION = Annotation("negative")
SKIPPED = Annotation("skipped")


class ConflictError(InputError):
    """A change was made against an outdated state, and would overwrite a concurrent change."""


@dataclass(frozen=True)
class AnnotationChange:
    """A change to one image. `key` is the file's content digest, so it survives a move."""

    key: str
    before: Annotation
    after: Annotation


@dataclass(frozen=True)
class ClassRename:
    """The rename or merge of class `old` into `new`; with `is_undo`, its reversal."""

    old: str
    new: str
    is_merge: bool = False
    is_undo: bool = False


@dataclass(frozen=True)
class ClassChange:
    """The creation (`before` is None), removal (`after` is None) or rename of a class.

    Attributes:
        position: The index in the class list; None appends a new class.
        merge_target: The class that a removed class is merged into, or that the inverse change
            splits it from again.
        is_undo: This is the inverse of an earlier change.
    """

    before: str | None
    after: str | None
    position: int | None = None
    merge_target: str | None = None
    is_undo: bool = False

    def to_rename(self) -> ClassRename | None:
        """Return the equivalent rename, or None if this only creates or removes a class."""
        old, new = (self.after, self.before) if self.is_undo else (self.before, self.after)
        new = self.merge_target or new
        return ClassRename(old, new, bool(self.merge_target), self.is_undo) if old and new else None


@dataclass(frozen=True)
class ChangeSet:
    """Changes that are applied atomically, and only if every `before` value is still current."""

    annotations: list[AnnotationChange] = field(default_factory=list)
    classes: list[ClassChange] = field(default_factory=list)

    def build_inverse(self) -> Self:
        """Return the change set that undoes this one."""
        annotations = [
            AnnotationChange(change.key, change.after, change.before) for change in self.annotations
        ]
        classes = [
            replace(change, before=change.after, after=change.before, is_undo=not change.is_undo)
            for change in reversed(self.classes)
        ]
        return type(self)(annotations, classes)
