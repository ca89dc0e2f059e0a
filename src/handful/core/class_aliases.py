"""The former names of renamed classes, so that old directories and tables still apply."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from handful.data.labels import compute_spelling_key

logger = logging.getLogger(__name__)

type ClassAliases = Mapping[str, Any]


def record_rename(aliases: ClassAliases, old: Any, new: Any) -> ClassAliases:
    """Return `aliases` with `old`, and every former name of it, pointing to `new`."""
    redirected = {name: new if label == old else label for name, label in aliases.items()}
    return {**redirected, str(old): new}


def prune_aliases(aliases: ClassAliases, classes: Collection[Any]) -> ClassAliases:
    """Drop the aliases whose class is gone, and those that name a class again."""
    class_keys = {compute_spelling_key(label) for label in classes}
    return {
        name: label
        for name, label in aliases.items()
        if label in classes and compute_spelling_key(name) not in class_keys
    }


def resolve_aliases(labels: Sequence[Any], aliases: ClassAliases) -> list[Any]:
    """Replace each former class name, in any spelling, with the current one."""
    by_key = {compute_spelling_key(name): label for name, label in aliases.items()}
    replacements = {
        label: by_key[key]
        for label in dict.fromkeys(labels)
        if (key := compute_spelling_key(label)) in by_key
    }
    for old, new in replacements.items():
        logger.info("Read the former class name '%s' as '%s'.", old, new)
    return [replacements.get(label, label) for label in labels]
