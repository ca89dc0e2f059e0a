"""The on-disk format of `labelling.sqlite`. Changing a stored name here breaks existing stores.

Both tables map a text key to a JSON value. `marks` has a `StoredEntry` for each image digest.
`notes` has a row for each `MetadataKey`. Readers ignore unknown rows and fields, so adding an
optional one needs no new version.
"""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, field

from handful.labelling.annotations import AnnotationKind

FORMAT_VERSION = 1
ANNOTATION_TABLE = "marks"
METADATA_TABLE = "notes"

type StoredKind = Literal["open", "class", "none", "skip"]

STORED_KINDS: dict[AnnotationKind, StoredKind] = {
    "unlabelled": "open",
    "class": "class",
    "negative": "none",
    "skipped": "skip",
}


class StoredAnnotation(Struct):
    kind: StoredKind
    label: str = ""


class StoredEntry(Struct):
    annotation: StoredAnnotation = field(name="mark")
    path: str
    sequence_number: int = field(name="turn")
    is_pending: bool = field(name="pending", default=True)


class StoredRename(Struct):
    old: str
    new: str
    is_merge: bool = False
    is_undo: bool = False


class StoredSampledPrediction(Struct):
    key: str
    label: str
    unknown: bool
    verdict: str | None = None  # Absent in release 0.5.


class StoredSpotCheck(Struct):
    sample: list[StoredSampledPrediction] = field(name="drawn")
    labelled_count: int = field(name="labelled")
    unlabelled_count: int = field(name="unlabelled")
    example_keys_by_class: dict[str, list[str]] = field(name="members")
    pool_signatures: list[str] | None = field(name="pool", default=None)  # Absent in release 0.5.


@dataclass(frozen=True)
class MetadataKey[Value]:
    """The name of a row of the metadata table, and the type of its value."""

    name: str
    value_type: type[Value]


# The class names, in the order of their keyboard shortcuts.
CLASSES_KEY = MetadataKey("classes", list[str])
# The classes of the saved model, as of the last synchronization.
MODEL_CLASSES_KEY = MetadataKey("in_model", list[str])
# The class renames that the saved model does not include yet.
RENAMES_KEY = MetadataKey("renames", list[StoredRename])
# The imported examples, as "DIGEST LABEL", and the imported class names.
IMPORTED_ITEMS_KEY = MetadataKey("taken", list[str])
# By image digest, the label that the user confirmed after it was flagged as a label issue.
CONFIRMED_LABELS_KEY = MetadataKey("vouched", dict[str, str])
# By pool hash, the digest of the last result table. The `table` row of release 0.5 names no pool,
# so it is ignored, and that table is never overwritten.
TABLE_DIGESTS_KEY = MetadataKey("tables", dict[str, str])
SPOT_CHECKS_KEY = MetadataKey("spot_checks", list[StoredSpotCheck])
# The single spot check of release 0.5 and earlier. It is only read.
LEGACY_SPOT_CHECK_KEY = MetadataKey("spot_check", StoredSpotCheck)
