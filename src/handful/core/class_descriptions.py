"""The texts that describe a model's classes, and their embeddings."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from handful.core.negation import Negation, extract_keywords, parse_negation
from handful.encoders.features import Features

_NUMBERING = re.compile(r"^(0\d+[._\- ]+|\d+[.)]\s*)(?=[^\W\d])")
_WORD_BOUNDARY = re.compile(r"_|(?:(?<=[a-z]{2})|(?<=No))(?=[A-Z][a-z])")


def convert_to_words(name: object) -> str:
    """Convert a name such as `mountain_lion`, `RiverLake` or `001.Sooty_Albatross` to words."""
    words = _WORD_BOUNDARY.sub(" ", _NUMBERING.sub("", str(name)))
    return " ".join(words.split()) or str(name)


class Description(NamedTuple):
    """A text of a class, and its L2-normalized embedding.

    Attributes:
        contrast: For a text such as `a leaf without spots`, the embedding of `a leaf` minus that
            of `spots`.
    """

    text: str
    vector: Features
    contrast: Features | None = None


class ClassEntry(NamedTuple):
    """All texts of one class.

    Attributes:
        descriptions: More than one if other classes were merged into it.
        former_names: Its names before a rename, if a negation depends on them.
    """

    descriptions: tuple[Description, ...]
    former_names: tuple[str, ...] = ()

    @property
    def is_plain(self) -> bool:
        first, *others = self.descriptions
        return not (others or self.former_names or first.contrast is not None)


class Complement(NamedTuple):
    """The `text` of class `class_index` negates class `positive_index`.

    Attributes:
        phrase_vector: The positive's embedding plus `Description.contrast`, if the two texts share
            a subject; else None.
    """

    class_index: int
    positive_index: int
    text: str
    phrase_vector: Features | None


@dataclass(frozen=True)
class ClassDescriptions:
    """The sorted classes of a model, with their texts and text embeddings.

    Attributes:
        texts: Each class's description, or else its name. Those of a merged class are joined by
            semicolons.
        vectors: The L2-normalized embedding of each class's first description [N, D].
        extended_entries: By class index, the entries that one text and vector cannot represent.
    """

    classes: NDArray[Any]
    texts: list[str]
    vectors: Features
    extended_entries: Mapping[int, ClassEntry] = field(default_factory=dict)

    @classmethod
    def from_entries(cls, entries: Mapping[Any, ClassEntry]) -> Self:
        classes = sorted(entries)
        texts = [
            "; ".join(str(description.text) for description in entries[name].descriptions)
            for name in classes
        ]
        vectors = np.array([entries[name].descriptions[0].vector for name in classes])
        extended = {
            index: entries[name] for index, name in enumerate(classes) if not entries[name].is_plain
        }
        return cls(np.array(classes), texts, vectors, extended)

    @property
    def entries(self) -> dict[Any, ClassEntry]:
        """The entry of each class, in the order of `classes`."""
        return {
            name: self.extended_entries.get(index)
            or ClassEntry((Description(self.texts[index], self.vectors[index]),))
            for index, name in enumerate(self.classes.tolist())
        }

    def merge_classes(self, newer: Self) -> Self:
        """Add the classes of `newer`. A class that is already present takes its new texts."""
        entries = self.entries
        for name, entry in newer.entries.items():
            entries[name] = entry._replace(former_names=entries.get(name, entry).former_names)
        return self.from_entries(entries)

    def select_classes(self, classes: Collection[Any]) -> Self:
        entries = self.entries
        return self.from_entries({name: entries[name] for name in classes})

    def rename_class(self, old: Any, new: Any) -> Self:
        """Move the descriptions of `old` to `new`, which keeps its own if it exists."""
        entries = self.entries
        old_index = list(entries).index(old)
        source = entries.pop(old)
        target = entries.get(new, ClassEntry(()))
        descriptions = _index_by_text([*target.descriptions, *source.descriptions])
        former_names = [*target.former_names, *source.former_names]
        if any(
            old_index in (complement.class_index, complement.positive_index)
            for complement in self.find_complements()
        ):
            former_names.append(convert_to_words(old))
        entries[new] = ClassEntry(tuple(descriptions.values()), tuple(dict.fromkeys(former_names)))
        return self.from_entries(entries)

    def find_complements(self) -> list[Complement]:
        """Pair each negated name or description with the first other class that it negates."""
        positives: list[tuple[int, Description]] = []
        negated: list[tuple[int, Description, Negation]] = []
        for index, (name, entry) in enumerate(self.entries.items()):
            vector = entry.descriptions[0].vector
            spellings = (convert_to_words(name), *entry.former_names)
            from_names = [Description(spelling, vector) for spelling in spellings]
            for description in _index_by_text([*from_names, *entry.descriptions]).values():
                if negation := parse_negation(description.text):
                    negated.append((index, description, negation))
                elif vector.any():
                    positives.append((index, description))
        # A positive's last keyword occurs in the negated term; this avoids a quadratic search.
        by_keyword = defaultdict(list)
        for index, description in positives if negated else ():
            for keyword in extract_keywords(description.text)[-1:]:
                by_keyword[keyword].append((index, description))
        complements = []
        for index, (text, _, contrast), negation in negated:
            candidates = (
                match for word in extract_keywords(negation.term) for match in by_keyword[word]
            )
            for positive_index, positive in candidates:
                if positive_index == index:
                    continue
                if negation.negates_term(positive.text):
                    complements.append(Complement(index, positive_index, text, None))
                    break
                if contrast is not None and negation.negates_phrase(positive.text):
                    phrase_vector = positive.vector + contrast
                    complements.append(Complement(index, positive_index, text, phrase_vector))
                    break
        return complements


def _index_by_text(descriptions: Sequence[Description]) -> dict[str, Description]:
    return {description.text: description for description in descriptions}
