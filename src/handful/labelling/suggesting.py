"""Selects the next images to label, from a saved model or from a session's current labels."""

from collections.abc import Sequence

import numpy as np

from handful.core.arrays import IndexArray, softmax
from handful.core.examples import EncodedExamples, compute_example_digest
from handful.core.head import TrainingSet
from handful.core.inference import run_predictor
from handful.encoders.encoder import Encoder
from handful.encoders.features import Features, ImageFeatures, ViewWeights
from handful.encoders.lazy_features import LazyFeatures
from handful.heads.kernel_ridge import KernelRidgeHead
from handful.heads.view_weighting import ViewWeightEstimator
from handful.labelling.acquisition import build_shortlist, select_images
from handful.model import Model

# Fitting a view takes longer with every example. Above this count, only the best views are fitted.
_MAX_EXAMPLES_FOR_ALL_VIEWS = 300
_BEST_VIEW_COUNT = 3


def suggest_files(
    paths: Sequence[str], count: int, model_or_encoder: Model | Encoder
) -> tuple[list[str], list[str]]:
    """Return up to `count` paths to label, never a model's own examples; and the read errors."""
    if isinstance(model_or_encoder, Model):
        model, encoder = model_or_encoder, model_or_encoder.encoder
    else:
        model, encoder = None, model_or_encoder.with_example_statistics(paths)
    assert encoder
    source = LazyFeatures(encoder, paths)
    weights = encoder.stages[0].weights
    features, rows = source.fetch_views(weights, np.arange(len(paths)))
    labelled = list(filter(None, (model.examples, model.negatives))) if model else []
    labelled_features = ImageFeatures.concatenate(
        [examples.features.select_views(weights) for examples in labelled] or [features[:0]]
    )
    # Identical images need only one label.
    first_indices: dict[bytes, int] = {}
    for index, content_id in enumerate(features.list_content_ids()):
        first_indices.setdefault(content_id, index)
    new_ids = first_indices.keys() - {*labelled_features.list_content_ids()}
    rows = rows[sorted(first_indices[content_id] for content_id in new_ids)]
    if digests := {digest for examples in labelled for digest in examples.digests}:
        rows = rows[
            np.array([compute_example_digest(paths[row]) not in digests for row in rows], bool)
        ]
    probabilities = None
    if model and (predictor := model.predictor.acquisition_predictor):
        batch = run_predictor(predictor, source)
        rows = build_shortlist(batch, rows[batch.scored[rows]], count, has_negatives=False)
        probabilities = batch.probabilities[rows]
    candidates = source.fetch_views(weights, rows)[0].concatenate_views(weights)
    selected = select_images(
        candidates, labelled_features.concatenate_views(weights), count, probabilities
    )
    return [paths[row] for row in rows[selected]], source.list_errors()


def select_with_head(
    candidates: ImageFeatures,
    examples: EncodedExamples,
    labelled_vectors: Features,
    stage_priors: Sequence[ViewWeights],
    count: int,
) -> IndexArray:
    """Return the indices of `count` selected `candidates`.

    They are ranked by the head alone, which is fitted several times faster than a whole model.

    Args:
        labelled_vectors: The first stage's joined views of the examples and the negative examples.
        stage_priors: Of the stages that both the candidates and the examples have passed through.
    """
    vectors = candidates.concatenate_views(stage_priors[0])
    if len(examples.classes) < 2:
        return select_images(vectors, labelled_vectors, count)
    groups = np.arange(len(examples))
    training_set = TrainingSet(examples.features, examples.class_indices, groups, stage_priors[-1])
    [head] = KernelRidgeHead().fit_blends(training_set, [_select_views(training_set)], np.float32)
    probabilities = softmax(head.compute_logits(candidates).astype(float))
    return select_images(vectors, labelled_vectors, count, probabilities)


def _select_views(training_set: TrainingSet) -> ViewWeights:
    prior, example_count = training_set.view_weights, len(training_set.class_indices)
    if example_count <= _MAX_EXAMPLES_FOR_ALL_VIEWS or len(prior) <= _BEST_VIEW_COUNT:
        return prior
    sample = training_set[np.arange(0, example_count, 2)]
    weights = ViewWeightEstimator(sample).estimate_weights(prior)
    best_views = sorted(weights, key=weights.__getitem__, reverse=True)[:_BEST_VIEW_COUNT]
    return {view: prior[view] for view in best_views}
