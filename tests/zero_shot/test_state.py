"""Storing a text classifier as arrays, and recording it as an ONNX graph."""

import json

import numpy as np
import pytest
from zero_shot_helpers import (
    EXAMPLE_SETS,
    MERGED_DESCRIPTIONS,
    MERGED_EXAMPLE_SETS,
    NAME_VECTORS,
    NEGATED_DESCRIPTIONS,
    NEGATED_EXAMPLE_SETS,
    QUERIES,
    TEXT_VIEW,
    create_descriptions,
    embed_by_last_word,
    fit_text_classifier,
    reload_classifier,
)

from handful.core.arrays import softmax
from handful.core.inference import run_predictor
from handful.onnx import recorder
from handful.onnx.assembly import declare_tensor, finish_graph, serialize_graph
from handful.onnx.session import open_session
from handful.zero_shot.state import restore_text_stage

FIT_ARGUMENTS = {
    f"{kind}, {name}": (examples, descriptions)
    for kind, descriptions, example_sets in [
        ("plain", create_descriptions(), EXAMPLE_SETS),
        ("merged", MERGED_DESCRIPTIONS, MERGED_EXAMPLE_SETS),
        ("negated", NEGATED_DESCRIPTIONS, NEGATED_EXAMPLE_SETS),
    ]
    for name, examples in example_sets.items()
}


@pytest.fixture(scope="module", params=FIT_ARGUMENTS)
def original_and_reloaded(request):
    examples, descriptions = FIT_ARGUMENTS[request.param]
    classifier = fit_text_classifier(examples, descriptions)
    return classifier, reload_classifier(classifier, examples)


def test_reload_preserves_predictions(original_and_reloaded):
    expected, actual = (run_predictor(predictor, QUERIES) for predictor in original_and_reloaded)
    assert actual.to_predictions() == expected.to_predictions()
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)


def test_reload_preserves_descriptions(original_and_reloaded):
    expected, actual = (predictor.descriptions for predictor in original_and_reloaded)
    assert actual.texts == expected.texts
    np.testing.assert_equal(actual.entries, expected.entries)


def test_recorded_graph_matches_numpy(original_and_reloaded):
    original, reloaded = original_and_reloaded
    views = dict(QUERIES.select_views(reloaded.text_stage.required_views).views)
    graph = recorder.Graph("names")
    inputs = {view: recorder.Value(graph, view) for view in views}
    scores = reloaded.text_stage.compute_scores(recorder, inputs)
    outputs = [
        (scores.logits, declare_tensor("logits")),
        (scores.novelty, declare_tensor("novelty")),
    ]
    proto = finish_graph(graph, [declare_tensor(view) for view in views], outputs)

    logits, novelty = open_session(serialize_graph(proto)).run(None, views)

    expected = original.text_stage.compute_scores(np, views)
    np.testing.assert_allclose(logits, expected.logits, atol=2e-3)
    np.testing.assert_allclose(novelty, expected.novelty, atol=2e-3)


@pytest.mark.parametrize("old_name", ["aaa", "not aaa"])
def test_reload_preserves_negation_of_renamed_class(old_name):
    descriptions = NEGATED_DESCRIPTIONS.rename_class(old_name, "ddd")
    descriptions = descriptions.merge_classes(embed_by_last_word({"ddd": ""}))
    reloaded = reload_classifier(fit_text_classifier(descriptions=descriptions))
    assert len(reloaded.descriptions.find_complements()) == 1


def test_format_3_stage_has_confidence_and_no_negation():
    texts = ["b", "not b"]
    arrays = {
        "words": np.frombuffer(json.dumps({"view": TEXT_VIEW, "texts": texts}).encode(), np.uint8),
        "vectors": NAME_VECTORS[:2],
        "has_examples": np.zeros(2, bool),
    }
    _, stage, has_confidence = restore_text_stage(arrays, np.array(texts), None)
    actual = softmax(stage.compute_scores(np, QUERIES.views).logits)
    expected = softmax(88 * QUERIES.views[TEXT_VIEW] @ NAME_VECTORS[:2].T)
    assert has_confidence
    np.testing.assert_allclose(actual, expected, atol=1e-5)
