"""Train/validation/test splits of a data set's classes. No split depends on a seed."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Any

from handful.utils.errors import InputError, format_truncated_list
from handful.utils.storage import read_json

SPLIT_NAMES = ("train", "val", "test")
type ClassSplit = dict[str, list[str]]


def load_published_split(name: str) -> Any:
    resource = resources.files("handful.research.datasets") / "class_lists" / f"{name}.json"
    return json.loads(resource.read_bytes())


def load_omniglot_split() -> ClassSplit:
    """Load Vinyals' split, which is stored as a range of character numbers per alphabet."""
    return {
        split_name: [
            f"{alphabet}/character{number:02}"
            for alphabet, (first, last) in alphabets.items()
            for number in range(first, last + 1)
        ]
        for split_name, alphabets in load_published_split("omniglot").items()
    }


def load_omniglot_random_split() -> ClassSplit:
    """Split the characters 1,100/100/423 as in MAML's code, with alphabets shared by splits."""
    names = sort_by_name_hash(chain.from_iterable(load_omniglot_split().values()))
    return {
        "train": sorted(names[:1100]),
        "val": sorted(names[1100:1200]),
        "test": sorted(names[1200:]),
    }


def sort_by_name_hash(classes: Iterable[str]) -> list[str]:
    """Sort `classes` by the SHA-256 of their names, which is a deterministic shuffle."""
    return sorted(classes, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())


def split_by_name(classes: Iterable[str]) -> ClassSplit:
    """Split `classes` 64/16/20 by name hash, with at least 5 in `val` and `test` if possible."""
    names = sort_by_name_hash(classes)
    min_count = min(5, len(names) // 3)
    test_count = max(min_count, round(0.2 * len(names)))
    val_count = max(min_count, round(0.16 * len(names)))
    return {
        "train": sorted(names[test_count + val_count :]),
        "val": sorted(names[test_count : test_count + val_count]),
        "test": sorted(names[:test_count]),
    }


def read_split(path: Path) -> ClassSplit:
    """Read a class split from a JSON file, and check that no class is listed twice."""
    split = read_json(path)
    if not isinstance(split, dict) or not all(
        isinstance(split.get(split_name), list)
        and all(isinstance(name, str) for name in split[split_name])
        for split_name in SPLIT_NAMES
    ):
        raise InputError(
            f'{path} must contain lists of class names under "train", "val" and "test".'
        )
    counts = Counter(name for split_name in SPLIT_NAMES for name in split[split_name])
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise InputError(
            f"{path} lists these classes more than once: {format_truncated_list(duplicates)}."
        )
    return {split_name: split[split_name] for split_name in SPLIT_NAMES}
