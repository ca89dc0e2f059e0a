"""Resolve the `label`, `unknown` and `verdict` cells of a result row into one example label."""

from typing import NamedTuple

from handful.utils.errors import InputError

PASS = "pass"
REJECT = "reject"


class Outcome(NamedTuple):
    """A row's cells, as the model wrote them or as they are now.

    Attributes:
        label: None for the label `unknown`, which marks a negative example; "" if it is blank.
        verdict: None if the cell is blank or absent.
    """

    label: str | None
    unknown: bool
    verdict: str | None


def compute_verdict(label: str, unknown: bool, good_class: str | None) -> str | None:
    """Return PASS or REJECT, or None if the model has no `good_class`."""
    if good_class is None:
        return None
    return PASS if label == good_class and not unknown else REJECT


def is_edited(original: Outcome, current: Outcome) -> bool:
    return (
        current.label != original.label
        or current.unknown != original.unknown
        or current.verdict not in (None, original.verdict)
    )


def resolve_label(original: Outcome, current: Outcome, good_class: str | None) -> str | None:
    """Return the class that the row is an example of, or None for a negative example.

    An edited cell overrides the unedited ones. An unedited row keeps the model's outcome.

    Raises:
        InputError: If two edited cells contradict each other.
    """
    label = current.label
    is_relabelled = label not in (original.label, "")
    set_unknown = current.unknown and not original.unknown
    cleared_unknown = original.unknown and not current.unknown
    new_verdict = current.verdict if current.verdict != original.verdict else None
    label_edit = f"label '{'unknown' if label is None else label}'"

    if new_verdict == PASS:
        if set_unknown:
            raise _build_conflict_error("verdict 'pass'", "unknown 'true'")
        if is_relabelled and (label is None or good_class not in (None, label)):
            raise _build_conflict_error("verdict 'pass'", label_edit)
        return good_class or label
    if is_relabelled:
        if label is None:
            if cleared_unknown:
                raise _build_conflict_error(label_edit, "unknown 'false'")
        elif new_verdict == REJECT and label == good_class:
            raise _build_conflict_error(label_edit, "verdict 'reject'")
        # With a good class, `unknown` also means rejected, which agrees with a defect class.
        elif set_unknown and good_class in (None, label):
            raise _build_conflict_error(label_edit, "unknown 'true'")
        return label
    if current.unknown or (new_verdict == REJECT and label in (good_class, "")):
        return None
    return label


def _build_conflict_error(first_edit: str, second_edit: str) -> InputError:
    return InputError(f"{first_edit} contradicts {second_edit}; change one of them")
