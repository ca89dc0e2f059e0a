"""Label normalisation: which spellings denote the same class, and which labels are reserved."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from handful.data.text import normalize_name, normalize_width
from handful.utils.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
# Not + - # * or ', which end real names: C++, A-, C#.
_TRAILING_PUNCTUATION = " .,;:!?\u2026\u3001\u3002"
_INTEGER = re.compile(r"0*([0-9]+)(\.0+)?")
_MISSING_VALUES = frozenset({"None", "nan", "<NA>", "NaT"})
# Spelling keys of the labels that mark a negative example in a table.
NEGATIVE_LABELS = ("unknown", "_unknown")
# Spelling keys that a table of examples does not read as a new class.
RESERVED_LABELS = (*NEGATIVE_LABELS, "?")

# The directory of negative examples, and of sorted copies that are predicted as unknown.
UNKNOWN_DIRECTORY = "_unknown"


def unify_labels(
    labels: Sequence[Any], known_classes: Sequence[Any] = (), *, from_directories: bool = False
) -> list[Any]:
    """Return `labels` with one spelling per class, preferring the spelling in `known_classes`.

    Spellings are merged if they differ only in case, spacing, trailing punctuation, character width
    or Unicode form. They are not merged if both are known classes, if they are directory names
    (`from_directories`), or if they are the two cases of a single letter.
    """
    if not from_directories:
        _check_no_missing_labels(labels, known_classes)
    counts = Counter(labels)
    known_by_key = _group_by_spelling_key(known_classes)
    class_by_label: dict[Any, Any] = {}
    for key, spellings in _group_by_spelling_key(counts).items():
        classes = known_by_key.get(key, [])
        if not classes and not from_directories:
            classes = _find_numerically_equal_classes(key, known_by_key)
        class_by_label |= _map_spellings_to_classes(spellings, classes, counts, from_directories)
    merged = [
        f"'{label}' as '{name}'"
        for label, name in class_by_label.items()
        if normalize_name(str(label)) != normalize_name(str(name))
    ]
    if merged:
        logger.info("Merged label spellings: %s.", format_truncated_list(merged))
    return [class_by_label[label] for label in labels]


def compute_spelling_key(label: object) -> str:
    """Return a key that is equal for labels that differ only in case, spacing or Unicode form."""
    return _normalize_label(label).lower()  # `casefold` would also merge Maße and Masse.


def is_negative_label(label: str, classes: Iterable[Any]) -> bool:
    """Return whether `label` marks a negative example. A class named `unknown` takes precedence."""
    key = compute_spelling_key(label)
    return key in NEGATIVE_LABELS and all(compute_spelling_key(name) != key for name in classes)


def choose_negative_label(classes: Sequence[Any]) -> str:
    """Return the label that marks a negative example in a table of these `classes`."""
    return "unknown" if is_negative_label("unknown", classes) else "_unknown"


def _normalize_label(label: object) -> str:
    text = " ".join(normalize_name(_INVISIBLE.sub("", normalize_width(str(label)))).split())
    return text.rstrip(_TRAILING_PUNCTUATION) or text


def _check_no_missing_labels(labels: Sequence[Any], known_classes: Sequence[Any]) -> None:
    def is_missing(label: object) -> bool:
        if not isinstance(label, str):
            return str(label) in _MISSING_VALUES
        # In an array of strings, NumPy has already turned NaN into "nan".
        return (label == "nan" or not _normalize_label(label)) and label not in list(known_classes)

    if missing := {str(label) for label in set(labels) if is_missing(label)}:
        indices = [
            index
            for index, label in enumerate(labels)
            if str(label) in missing and is_missing(label)
        ]
        raise InputError(
            "The labels at these indices are blank, None or NaN: "
            f"{format_truncated_list(indices)}. Label those examples, or remove them."
        )


def _group_by_spelling_key(labels: Iterable[Any]) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for label in labels:
        groups[compute_spelling_key(label)].append(label)
    return dict(groups)


def _find_numerically_equal_classes(key: str, known_by_key: dict[str, list[Any]]) -> list[Any]:
    """Return the classes, such as 007, that a spreadsheet would convert to the number `key`."""
    number = _INTEGER.fullmatch(key)
    if not number or key.startswith("00"):
        return []
    return [
        name
        for other, names in known_by_key.items()
        if (match := _INTEGER.fullmatch(other)) and match[1] == number[1]
        for name in names
    ]


def _map_spellings_to_classes(
    spellings: list[Any], classes: list[Any], counts: Counter[Any], from_directories: bool
) -> dict[Any, Any]:
    """Return the class of each of `spellings`, which share a spelling key with `classes`."""
    is_letter = len(_normalize_label(spellings[0])) == 1
    normalize: Callable[[str], str] = compute_spelling_key
    if from_directories:
        normalize = normalize_name
    elif is_letter:
        normalize = _normalize_label
    groups = defaultdict(list)
    for label in spellings:
        groups[normalize(str(label))].append(label)

    class_by_label = {}
    for group_key, group in groups.items():
        group_classes = classes
        if len(groups) > 1:
            group_classes = [name for name in classes if normalize(str(name)) == group_key]
        preferred_spelling = max(
            group, key=lambda label: (str(label) == _normalize_label(label), counts[label])
        )
        for label in group:
            class_by_label[label] = (
                _match_known_class(label, group_classes) if group_classes else preferred_spelling
            )
    names = list(dict.fromkeys(class_by_label.values()))
    if len(names) > 1 and not is_letter and not set(names) <= set(classes):
        logger.warning(
            "These directories have similar names but are separate classes: %s.",
            _format_names(names),
        )
    return class_by_label


def _match_known_class(label: Any, classes: list[Any]) -> Any:
    for normalize in (str, normalize_name, _normalize_label):
        matches = [name for name in classes if normalize(str(name)) == normalize(str(label))]
        if len(matches) == 1:
            return matches[0]
    if len(classes) > 1:
        raise InputError(
            f"The label '{label}' could be any of {_format_names(classes)}. Write it exactly."
        )
    if len(_normalize_label(label)) == 1 and _normalize_label(label).isalpha():
        raise InputError(
            f"The label '{label}' differs from the class '{classes[0]}' only in case. If it is "
            f"that class, write '{classes[0]}'. If it is new, pass examples of both at once."
        )
    return classes[0]


def _format_names(names: Sequence[Any]) -> str:
    return format_truncated_list([f"'{name}'" for name in names])
