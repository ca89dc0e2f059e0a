"""The stored form of class descriptions and a `TextStage`, apart from the examples' own stage."""

import json
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from handful.classification.stage import HeadStage
from handful.core.class_descriptions import ClassDescriptions, ClassEntry, Description
from handful.core.state import (
    InconsistentModelError,
    NamedArrays,
    convert_to_byte_array,
    encode_struct,
)
from handful.zero_shot.group_mixture import GroupMixture
from handful.zero_shot.matcher import TextMatcher
from handful.zero_shot.text_blend import TextBlend
from handful.zero_shot.text_stage import ExampleScorer, TextStage

# The array names of the fields of `TextMatcher`, in order.
_MATCHER_ARRAYS = ("matcher/vectors", "matcher/offsets", "matcher/class_indices")


class StoredClassEntry(Struct):
    class_index: int
    texts: list[str]
    former_names: tuple[str, ...]


class StoredTexts(Struct):
    """The JSON in the array `words`. Format 3 has only the first two fields."""

    view: str
    texts: list[str]
    has_confidence: bool = True
    extended_entries: list[StoredClassEntry] = msgspec.field(default_factory=list)


def store_text_stage(
    descriptions: ClassDescriptions, stage: TextStage, has_confidence: bool
) -> NamedArrays:
    entries, arrays = _store_extended_entries(descriptions)
    texts = StoredTexts(stage.view, list(map(str, descriptions.texts)), has_confidence, entries)
    arrays |= {
        "words": convert_to_byte_array(json.dumps(encode_struct(texts)).encode()),
        "vectors": descriptions.vectors,
        "has_examples": stage.has_examples,
        "column_classes": stage.column_classes.astype(np.int64),
    }
    matcher = stage.matcher
    if not matcher.is_plain:
        values = (matcher.vectors, matcher.offsets, matcher.class_indices.astype(np.int64))
        arrays |= zip(_MATCHER_ARRAYS, values, strict=True)
    if stage.example_scorer:
        blend = stage.example_scorer.blend
        arrays |= {"means": blend.class_means, "weight": np.array([blend.weight])}
    if stage.mixture:
        arrays["mixture_weights"] = stage.mixture.gate_weights
    return arrays


def restore_text_stage(
    arrays: NamedArrays, classes: NDArray[Any], example_stage: HeadStage | None
) -> tuple[ClassDescriptions, TextStage, bool]:
    """Return the arguments of `store_text_stage`, given the stage of its `example_scorer`."""
    texts = msgspec.convert(json.loads(arrays["words"].tobytes()), StoredTexts)
    vectors, has_examples = arrays["vectors"], arrays["has_examples"]
    if len(classes) != len(vectors) or has_examples.any() != (example_stage is not None):
        raise InconsistentModelError("its classes do not match its arrays")
    entries = _restore_extended_entries(texts.extended_entries, arrays)
    descriptions = ClassDescriptions(classes, texts.texts, vectors, entries)
    matcher = TextMatcher.from_vectors(vectors)
    if _MATCHER_ARRAYS[0] in arrays:
        matcher = TextMatcher(*(arrays[name] for name in _MATCHER_ARRAYS))
    column_classes = arrays.get("column_classes", np.arange(len(classes)))
    has_examples = np.pad(has_examples, (0, len(column_classes) - len(classes)))
    scorer, mixture = None, None
    if example_stage:
        means = arrays["means"]
        blend = TextBlend(matcher.select_classes(has_examples), means, float(arrays["weight"][0]))
        scorer = ExampleScorer(example_stage, blend)
        if not has_examples.all():
            weights = arrays["mixture_weights"]
            mixture = GroupMixture.from_weights(matcher, has_examples, means, weights)
    stage = TextStage(texts.view, matcher, column_classes, scorer, mixture)
    return descriptions, stage, texts.has_confidence


def _store_extended_entries(
    descriptions: ClassDescriptions,
) -> tuple[list[StoredClassEntry], NamedArrays]:
    stored_entries = []
    arrays: NamedArrays = {}
    for class_index, entry in descriptions.extended_entries.items():
        texts = [str(description.text) for description in entry.descriptions]
        stored_entries.append(StoredClassEntry(class_index, texts, entry.former_names))
        for index, description in enumerate(entry.descriptions):
            arrays[f"entries/{class_index}/{index}/vector"] = description.vector
            if description.contrast is not None:
                arrays[f"entries/{class_index}/{index}/contrast"] = description.contrast
    return stored_entries, arrays


def _restore_extended_entries(
    stored_entries: list[StoredClassEntry], arrays: NamedArrays
) -> dict[int, ClassEntry]:
    entries = {}
    for stored in stored_entries:
        prefix = f"entries/{stored.class_index}"
        descriptions = tuple(
            Description(
                text, arrays[f"{prefix}/{index}/vector"], arrays.get(f"{prefix}/{index}/contrast")
            )
            for index, text in enumerate(stored.texts)
        )
        entries[stored.class_index] = ClassEntry(descriptions, stored.former_names)
    return entries
