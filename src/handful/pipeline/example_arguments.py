"""Parses the forms in which Python callers pass examples and class names."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from handful.core.examples import NEGATIVE_LABEL
from handful.data.class_names import read_class_names
from handful.data.examples import read_classes
from handful.data.labels import compute_spelling_key, unify_labels
from handful.data.tabular.label_table import read_label_frame
from handful.utils.errors import InputError

type NamesArgument = bool | str | os.PathLike[str] | Mapping[Any, str] | Iterable[Any] | None


class ExampleArguments(NamedTuple):
    """The arguments of `fit_model` and `add_examples` that describe the examples."""

    images: Any
    labels: Any
    from_directories: bool = False
    descriptions: dict[str, str] | None = None
    negatives: Sequence[Any] = ()

    def split_negatives(self) -> "ExampleArguments":
        """Make negative examples of the images whose label is `unknown`, as a label table does."""
        labels = self.labels.tolist()
        is_negative = np.array(
            [compute_spelling_key(label) == NEGATIVE_LABEL for label in labels], bool
        )
        if not is_negative.any():
            return self
        return ExampleArguments(
            list(compress(self.images, ~is_negative)),
            list(compress(labels, ~is_negative)),
            negatives=list(compress(self.images, is_negative)),
        )


def read_labelled_source(
    source: Any, *, use_names: bool, known_classes: Collection[str] = ()
) -> ExampleArguments:
    """Read a path as the commands do, or a data frame with the columns of a label table."""
    if isinstance(source, str | os.PathLike):
        examples = read_classes(Path(source), names=use_names, known_classes=known_classes)
        return ExampleArguments(
            examples.paths,
            examples.labels,
            examples.from_directories,
            examples.descriptions,
            examples.negatives,
        )
    if not hasattr(source, "columns"):
        raise InputError(
            "The labels are missing. Pass images and their labels; or else a directory with one "
            "subdirectory per class, a CSV file of path,label, or a data frame with those columns."
        )
    images, labels, negatives = read_label_frame(source, known_classes)
    return ExampleArguments(images, labels, negatives=negatives)


def parse_names_argument(names: NamesArgument, labels: Iterable[Any]) -> dict[Any, str] | None:
    """Return descriptions by class, spelled as in `labels`; None if class names are disabled."""
    if names is None or isinstance(names, bool):
        return {} if names else None
    if isinstance(names, str | os.PathLike):
        if not Path(names).is_file():
            raise InputError(f"`names` must be a list, a dictionary or a text file; got {names}.")
        names = read_class_names(Path(names))
    texts = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, "")
    classes = unify_labels(list(texts), list(set(labels)))
    return {name: text or "" for name, text in zip(classes, texts.values(), strict=True)}
