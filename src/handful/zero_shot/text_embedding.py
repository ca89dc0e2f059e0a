"""Embeds class names and descriptions with SigLIP 2's text tower."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from handful.core.arrays import normalize_features
from handful.core.class_descriptions import (
    ClassDescriptions,
    ClassEntry,
    Description,
    convert_to_words,
)
from handful.core.examples import check_size_limits
from handful.core.head import Head
from handful.core.negation import parse_negation
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW, Features
from handful.registry import BACKEND_FUNCTIONS, ENCODERS
from handful.utils.errors import InputError, SettingError, TextTooLong, require

# The bare text suits objects, and the sentence suits scenes and animals. Their mean serves both.
PROMPTS = ("this is a photo of {}.", "{}")

_POOLED_VIEW = "siglip.pool"
_MAX_NAME_LENGTH_IN_MESSAGES = 60


def get_text_aligned_view(encoder: Encoder | None) -> str:
    """Return the view that shares its embedding space with texts, or raise SettingError."""
    if encoder and _POOLED_VIEW in encoder.weights:
        return _POOLED_VIEW
    if encoder and encoder.name.partition("@")[0] == ENCODERS["siglip2-base"].target:
        return DEFAULT_VIEW
    raise SettingError(
        "Class names can be matched with images only by SigLIP 2, which this encoder lacks. "
        "Choose the encoder default, accurate or siglip2-base."
    )


def check_text_support(encoder: Encoder | None, head: Head) -> None:
    """Raise SettingError unless both can use class names. Call this before any download."""
    get_text_aligned_view(encoder)
    require(
        head.traits.blends_views,
        "Class names work only with the default method, kernel-ridge. Omit `method`.",
    )


def embed_descriptions(
    descriptions: Mapping[Any, str], *, use_cache: bool = True
) -> ClassDescriptions:
    """Embed each class's description, or its name if that is empty. This may download weights."""
    check_size_limits(list(descriptions))
    texts = {name: descriptions[name] or convert_to_words(name) for name in sorted(descriptions)}
    negations = {
        name: negation
        for name, class_text in texts.items()
        if (negation := parse_negation(class_text)) and negation.subject
    }
    phrases = [(name, phrase) for name, negation in negations.items() for phrase in negation]
    vectors = _embed_texts([*texts.items(), *phrases], use_cache)
    contrasts = {
        name: vectors[negation.subject] - vectors[negation.term]
        for name, negation in negations.items()
    }
    return ClassDescriptions.from_entries(
        {
            name: ClassEntry((Description(class_text, vectors[class_text], contrasts.get(name)),))
            for name, class_text in texts.items()
        }
    )


def _embed_texts(class_texts: Sequence[tuple[Any, str]], use_cache: bool) -> dict[str, Features]:
    """Return the mean embedding over `PROMPTS` by text, for pairs of class and text."""
    texts = [class_text for _, class_text in class_texts]
    prompts = [prompt.format(class_text) for class_text in texts for prompt in PROMPTS]
    try:
        vectors = BACKEND_FUNCTIONS["encode-texts"].load()(prompts, use_cache=use_cache)
    except TextTooLong as error:
        name = str(class_texts[error.index // len(PROMPTS)][0])
        if len(name) > _MAX_NAME_LENGTH_IN_MESSAGES:
            name = f"{name[:_MAX_NAME_LENGTH_IN_MESSAGES]}..."
        raise InputError(
            f"The description of '{name}' is too long: the limit is about 40 words. Shorten it by "
            f"{max(error.excess_fraction, 0.1):.0%} or more, to what is visible in the image."
        ) from error
    means = vectors.reshape(len(texts), len(PROMPTS), -1).mean(1)
    return dict(zip(texts, normalize_features(means, np.float32).astype(np.float32), strict=True))
