"""The decision rule in an exported graph: the examples' own labels, the costs and the verdict."""

import numpy as np
import onnx

from handful.core.arrays import (
    PER_ROW,
    IndexArray,
    encode_one_hot,
    l2_normalize,
    normalize_features,
    split_into_batches,
)
from handful.core.forward import ForwardOutputs
from handful.core.inference import run_predictor
from handful.core.predictions import NEGATIVE_EXAMPLE, NOT_AN_EXAMPLE, PASS, REJECT
from handful.export.graph_context import GraphContext
from handful.model import Model
from handful.onnx import recorder
from handful.onnx.assembly import DeclaredOutput, declare_tensor, get_element_type

# A graph cannot hash its input, and the caller's resizing changes the features slightly. An image
# therefore matches an example within this cosine distance, and within this fraction of the distance
# from that example to its nearest neighbor among the examples.
_MAX_MATCH_DISTANCE = 0.02
_MAX_NEIGHBOR_FRACTION = 0.25
_BATCH_SIZE = 1024


def record_example_labels(
    outputs: ForwardOutputs, model: Model, context: GraphContext
) -> ForwardOutputs:
    """Give their own labels to the examples that the predictor may get wrong."""
    rows, class_indices = _select_overridden_examples(model)
    if not len(rows):
        return outputs
    first_stage_views = model.predictor.info.first_stage_views
    view = min(first_stage_views)
    stored = model.examples.concatenate(model.negatives).features.views[view]
    vectors = normalize_features(stored, np.float32)
    radii = np.full(len(rows), _MAX_MATCH_DISTANCE if model.encoder else 1e-6)
    for batch in split_into_batches(len(rows), _BATCH_SIZE):
        distances = 1 - vectors[rows[batch]] @ vectors.T
        distances[np.arange(len(distances)), rows[batch]] = np.inf
        radii[batch] = np.minimum(radii[batch], _MAX_NEIGHBOR_FRACTION * distances.min(1))

    queries = context.get_views(first_stage_views)[view].reshape(-1, vectors.shape[1])
    cosines = l2_normalize(recorder, queries) @ vectors[rows].T
    matches = cosines.apply("Greater", 1 - radii).to_float()
    example_labels = matches @ encode_one_hot(class_indices, len(model.classes), np.float32)
    is_labelled = example_labels.sum(**PER_ROW)
    is_negative = matches @ (class_indices == NEGATIVE_EXAMPLE)[:, None].astype(np.float32)
    predicted = (outputs.probabilities * model.decision_rule.costs).apply("Hardmax", axis=1)
    is_overridden = is_labelled - (predicted * example_labels).sum(**PER_ROW)
    return ForwardOutputs(
        outputs.probabilities * (1 - is_overridden) + example_labels * is_overridden,
        outputs.novelty,
        (outputs.unknown * (1 - is_labelled)).apply("Max", is_negative),
    )


def _select_overridden_examples(model: Model) -> tuple[IndexArray, IndexArray]:
    """Return rows among the examples and then the negative examples, and their class indices.

    No image passes for being near a good example: a small defect hardly changes its features.
    """
    examples = model.examples.concatenate(model.negatives)
    if not examples:
        return np.empty(0, np.intp), np.empty(0, np.intp)
    class_indices = model.example_lookup.find_classes(examples.features, np.arange(len(examples)))
    if (good_index := model.decision_rule.good_index) is not None:
        is_selected = class_indices != good_index
    else:
        batch = run_predictor(model.predictor, examples.features, costs=model.costs)
        is_selected = (
            np.where(batch.unknown, NEGATIVE_EXAMPLE, batch.label_indices) != class_indices
        )
    rows = np.flatnonzero(is_selected & (class_indices != NOT_AN_EXAMPLE))
    return rows, class_indices[rows]


def record_decisions(outputs: ForwardOutputs, model: Model) -> list[DeclaredOutput]:
    """Return the exported graph's outputs with their declarations."""
    rule, probabilities = model.decision_rule, outputs.probabilities
    unknown = outputs.unknown.apply("Squeeze", [1]).apply("Greater", 0.0)
    declared = [
        (probabilities, declare_tensor("probabilities", shape=["batch", len(rule.classes)])),
        (outputs.novelty.apply("Squeeze", [1]), declare_tensor("novelty", shape=["batch"])),
        (unknown, declare_tensor("unknown", bool, ["batch"])),
    ]
    if rule.good_index is None and not model.costs:
        return declared
    labels = (probabilities * rule.costs).apply("ArgMax", axis=1, keepdims=0)
    if rule.good_index is not None:
        passes = labels.apply("Equal", [rule.good_index]).apply("And", unknown.apply("Not"))
        texts = onnx.numpy_helper.from_array(np.array([REJECT, PASS], object))
        indices = passes.apply("Cast", to=get_element_type(np.int64))
        verdicts = probabilities.graph.add_node("Constant", value=texts).apply("Gather", indices)
        declared.append((verdicts, declare_tensor("verdict", object, ["batch"])))
    if model.costs:
        declared.append((labels, declare_tensor("label", np.int64, ["batch"])))
    return declared
