"""Detecting class leakage: evaluation classes that a run was trained or validated on."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from handful.core.class_descriptions import convert_to_words
from handful.research.datasets.dataset_images import DatasetImage
from handful.research.experiments.run import Run

logger = logging.getLogger(__name__)


def warn_about_overlap(run: Run, class_files: Mapping[str, Sequence[DatasetImage]]) -> str | None:
    """Log a warning if `describe_overlap` finds an overlap, and return its description."""
    if overlap := describe_overlap(run, class_files):
        logger.warning(
            "%s was %s, so this is no fair test of novel classes.", run.directory, overlap
        )
    return overlap


def describe_overlap(run: Run, class_files: Mapping[str, Sequence[DatasetImage]]) -> str | None:
    """Describe how many classes of `class_files` the run was trained or validated on, if any.

    Classes are matched by name, ignoring case, separators and numeric prefixes.
    """
    recipe = run.recipe
    trained_classes = list(run.split["train"])
    validated_classes = []
    if recipe.novel.shots:
        trained_classes += run.split["val"] + run.split["test"]
    # Evaluating on exactly the validation classes is deliberate, and is not reported.
    elif recipe.train.validate_every and set(class_files) != set(run.split["val"]):
        validated_classes = run.split["val"]
    aliases_by_class = [_list_class_aliases(name, files) for name, files in class_files.items()]
    clauses = []
    for verb, names in (("trained", trained_classes), ("validated", validated_classes)):
        seen_names = set(map(_normalize_class_name, names))
        if count := sum(not seen_names.isdisjoint(aliases) for aliases in aliases_by_class):
            clauses.append(f"{verb} on {count:,}")
    if not clauses:
        return None
    return f"{' and '.join(clauses)} of the {len(class_files):,} classes scored"


def _list_class_aliases(name: str, files: Sequence[DatasetImage]) -> set[str]:
    """Return the normalized `name`, and the last two directory names of each file.

    Read as a directory of classes, Omniglot's `Greek/character01` is the class `character01`, or
    a subdirectory of the class `Greek`.
    """
    directories = {os.fspath(file).rpartition(os.sep)[0] for file in files}
    suffixes = ["/".join(Path(directory).resolve().parts[-2:]) for directory in directories]
    return set(map(_normalize_class_name, [name, *suffixes]))


def _normalize_class_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", convert_to_words(name).casefold())
