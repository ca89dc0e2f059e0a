"""Fits a model. Every fit, edit and labelling update ends in `fit_encoded_examples`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from handful.core.class_descriptions import ClassDescriptions
from handful.core.decision_rule import resolve_class
from handful.core.examples import NEGATIVE_LABEL, EncodedExamples, check_size_limits
from handful.core.head import Head, HeadTraits
from handful.core.predictor import FitRequest, fit_predictor
from handful.data.tabular.attributes import read_attributes
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW, ViewWeights
from handful.heads.selection import create_attribute_head, create_head, require_savable
from handful.model import Model
from handful.pipeline.example_encoding import encode_examples, index_images
from handful.pipeline.prediction import Images
from handful.registry import MethodChoice
from handful.utils.errors import InputError, require
from handful.zero_shot.text_embedding import check_text_support, embed_descriptions


def fit_model(
    encoder: Encoder | None,
    method: str | None,
    images: Images,
    labels: Sequence[Any],
    *,
    negatives: Images = (),
    attributes: Path | None = None,
    descriptions: Mapping[Any, str] | None = None,
    good: Any = None,
    device: str = "auto",
    must_be_savable: bool = False,
) -> Model:
    """Fit a model to images. Invalid arguments raise an error before any image is encoded.

    Args:
        negatives: Images of none of the classes.
        attributes: A table with a row of attributes for each class.
        descriptions: Enables class names. A class that is described here needs no example, and an
            empty description stands for the name itself.
        good: The class that anomaly detection treats as good. A single class is good by default.
    """
    if len(negatives) and not len(labels) and not descriptions:
        raise InputError("There are only negative examples. Give examples of a class too.")
    if attributes:
        require(
            descriptions is None and good is None,
            "`attributes` cannot be combined with class names or `good`.",
        )
        require(not len(negatives), "`attributes` cannot be combined with negative examples.")
    _check_labels(labels, descriptions is not None, 1 if encoder and not attributes else 2)
    run_directory = encoder.run if encoder else None
    table = read_attributes(attributes) if attributes else None
    if table:
        choice, head = create_attribute_head(
            method, table, np.unique(labels), run_directory, device
        )
    else:
        choice, head = create_head(method, run_directory, device)
    if must_be_savable:
        require_savable(choice, head.traits)
    embedded = None
    if descriptions is not None:
        texts = dict.fromkeys(labels, "") | dict(descriptions)
        embedded = extend_descriptions(None, texts, encoder, head)
    if good is not None:
        good = resolve_class(good, np.unique(labels).tolist())
    if good is not None or (not embedded and len(set(labels)) == 1):
        require(encoder is not None, "Anomaly detection needs images, not a feature matrix.")
        require_savable(choice, head.traits, "be used for anomaly detection")
    _check_class_count(head.traits, len(set(labels)))

    encoder = encoder.with_example_statistics([*images, *negatives]) if encoder else None
    examples = encode_examples(encoder, images, labels, pixels=head.traits.adapts_network)
    encoded_negatives = encode_negatives(encoder, negatives)
    request = FitRequest(
        encoder,
        get_stage_priors(encoder),
        head,
        examples,
        negatives=encoded_negatives,
        descriptions=embedded,
        attribute_classes=np.array(table.classes) if table else None,
        good_class=good,
        images=index_images(examples, images) | index_images(encoded_negatives, negatives),
    )
    return fit_encoded_examples(request, choice, device)


def create_fit_request(
    encoder: Encoder | None,
    method: MethodChoice,
    examples: EncodedExamples,
    *,
    device: str = "auto",
    descriptions: ClassDescriptions | None = None,
    **fields: Any,
) -> FitRequest:
    """Validate encoded `examples`, and embed the names of the classes that `descriptions` lacks.

    `fields` are further fields of `FitRequest`.
    """
    _check_labels(examples.labels.tolist(), descriptions is not None, 1 if encoder else 2)
    _, head = create_head(method.text, encoder.run if encoder else None, device)
    _check_class_count(head.traits, len(examples.classes))
    if descriptions:
        new_classes = set(examples.classes.tolist()) - set(descriptions.classes.tolist())
        texts = dict.fromkeys(new_classes, "")
        descriptions = extend_descriptions(descriptions, texts, encoder, head)
    priors = get_stage_priors(encoder)
    return FitRequest(encoder, priors, head, examples, descriptions=descriptions, **fields)


def fit_encoded_examples(request: FitRequest, method: MethodChoice, device: str = "auto") -> Model:
    """Fit the predictor that `request` selects, independently of the examples' order."""
    examples = request.examples.sort_canonically()
    if request.encoder:
        examples = examples.drop_duplicates()
    negatives = (
        request.negatives.sort_canonically().drop_duplicates() if request.negatives else None
    )
    predictor, report = fit_predictor(replace(request, examples=examples, negatives=negatives))
    return Model(request.encoder, method, predictor, report, examples, negatives, device)


def extend_descriptions(
    descriptions: ClassDescriptions | None,
    texts: Mapping[Any, str],
    encoder: Encoder | None,
    head: Head,
) -> ClassDescriptions | None:
    """Embed `texts` by class and merge them into `descriptions`."""
    if descriptions and not texts:
        return descriptions
    check_text_support(encoder, head)
    assert encoder
    embedded = embed_descriptions(texts, use_cache=encoder.use_cache)
    return descriptions.merge_classes(embedded) if descriptions else embedded


def encode_negatives(encoder: Encoder | None, images: Images) -> EncodedExamples | None:
    return encode_examples(encoder, images, [NEGATIVE_LABEL] * len(images)) if len(images) else None


def get_stage_priors(encoder: Encoder | None) -> list[ViewWeights]:
    return [stage.weights for stage in encoder.stages] if encoder else [{DEFAULT_VIEW: 1.0}]


def _check_labels(labels: Sequence[Any], has_descriptions: bool, min_class_count: int) -> None:
    check_size_limits(labels)
    if has_descriptions:
        return
    if not len(labels):
        raise InputError("There are no examples. Give some, or the names of the classes.")
    if (class_count := len(set(labels))) < min_class_count:
        raise InputError(f"At least two classes are needed, but got {class_count} class.")


def _check_class_count(traits: HeadTraits, class_count: int) -> None:
    require(
        traits.ways in (None, class_count),
        f"This model has a fixed head for {traits.ways} classes, but was given {class_count}. "
        f"Train one with train.ways={class_count}, or choose a method without a fixed head.",
    )
