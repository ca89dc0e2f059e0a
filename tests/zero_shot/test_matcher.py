"""Matching images with merged and negated classes."""

from types import SimpleNamespace

import numpy as np
import pytest
from zero_shot_helpers import (
    AXES,
    CLASSES,
    IMAGE_AXIS,
    MERGED_DESCRIPTIONS,
    MERGED_EXAMPLE_SETS,
    NEGATED_DESCRIPTIONS,
    NEGATED_EXAMPLE_SETS,
    TARGETS,
    UNRELATED_VECTORS,
    create_text_vectors,
    fit_text_classifier,
    predict_labels,
    reload_classifier,
)

from handful.core.class_descriptions import ClassDescriptions
from handful.encoders import text
from handful.zero_shot.text_embedding import embed_descriptions


@pytest.mark.parametrize("example_set", MERGED_EXAMPLE_SETS)
def test_merged_class_matches_both_descriptions(example_set):
    classifier = fit_text_classifier(MERGED_EXAMPLE_SETS[example_set], MERGED_DESCRIPTIONS)
    expected = np.where(TARGETS == 0, "c", CLASSES[TARGETS])
    assert (predict_labels(classifier) == expected).reshape(6, -1).mean(1).min() > 0.8


def test_merged_class_matches_both_descriptions_after_edits():
    new_class = ClassDescriptions(np.array(["g"]), ["g"], UNRELATED_VECTORS[:1])
    descriptions = MERGED_DESCRIPTIONS.merge_classes(new_class).rename_class("c", "z")
    descriptions = descriptions.select_classes(["g", "z"])
    labels = predict_labels(fit_text_classifier(descriptions=descriptions))
    assert descriptions.texts == ["g", "c; a"]
    assert (labels[np.isin(TARGETS, [0, 2])] == "z").mean() > 0.9


@pytest.mark.parametrize("example_set", NEGATED_EXAMPLE_SETS)
def test_negated_class_matches_images_of_no_other_class(example_set):
    classifier = fit_text_classifier(NEGATED_EXAMPLE_SETS[example_set], NEGATED_DESCRIPTIONS)
    labels = predict_labels(classifier)
    expected = np.array(["aaa", "bbb", *["not aaa"] * 4])[TARGETS]
    assert min((labels[expected == name] == name).mean() for name in set(expected)) > 0.6
    assert "unknown" not in labels


def test_negated_phrase_is_compared_with_its_subject(monkeypatch):
    def encode_texts(prompts, use_cache):
        # The subject matches every image, so both phrases are above the presence threshold.
        counts = np.array([[prompt.count("spots"), prompt.count("leaf")] for prompt in prompts])
        return create_text_vectors(counts @ [0.25 * AXES[0], 0.15 * IMAGE_AXIS])

    monkeypatch.setattr(text, "SIGLIP2_TEXT", SimpleNamespace(encode=encode_texts))
    descriptions = embed_descriptions(
        {"clean": "a leaf without spots", "spotted": "a leaf with spots"}
    )
    # A refit after loading needs the stored contrast vector.
    reloaded = reload_classifier(fit_text_classifier(descriptions=descriptions))
    labels = predict_labels(fit_text_classifier(descriptions=reloaded.descriptions))
    assert (labels[TARGETS == 0] == "spotted").mean() > 0.8
    assert (labels[TARGETS != 0] == "clean").mean() > 0.7
