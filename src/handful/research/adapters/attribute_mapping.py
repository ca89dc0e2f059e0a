"""Generalised zero-shot learning on a user's examples, with calibrated stacking."""

import logging
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from handful.encoders.features import Features
from handful.research.episodes.attributes import AttributeSampler, build_attribute_support
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.learner import Learner
from handful.research.episodes.options import validate_options
from handful.research.evaluation.generalised import (
    compute_harmonic_mean,
    compute_per_class_accuracies,
    compute_query_logits,
)
from handful.research.methods.zero_shot import ZeroShotRelation
from handful.research.training.loop import train
from handful.research.training.schedule import Schedule

logger = logging.getLogger(__name__)

DEFAULT_OPTIONS = {"attribute_hidden": 512, "relation_hidden": 512}
SCHEDULE = Schedule(steps=600, learning_rate=1e-3, decay_at=(0.7,), decay=0.2, precision="float32")
FOLD_COUNT = 3


class AttributeScorer:
    """Maps features to logits over all classes of an attribute table.

    Args:
        attributes: The class descriptions [class_count, attribute_count].
        penalties: The values [class_count] to subtract from the logits.
    """

    def __init__(
        self, learner: Learner[Any], attributes: Tensor, penalties: Tensor, device: str
    ) -> None:
        self._learner = learner
        self._support = build_attribute_support(attributes)
        self._penalties = penalties
        self._device = device

    def __call__(self, features: Features) -> NDArray[np.float64]:
        queries = torch.tensor(features).flatten(1)
        logits = compute_query_logits(self._learner, self._support, queries, self._device)
        return (logits - self._penalties).double().numpy()


class _FoldScores(NamedTuple):
    """The logits of all examples in one cross-validation fold over classes.

    Attributes:
        is_seen_class: True for each class that the fold trained on.
        is_seen_query: True for each example that measures the accuracy on those classes.
    """

    logits: Tensor
    is_seen_class: Tensor
    is_seen_query: Tensor


def fit_attribute_scorer(
    examples: LabelledSet, attributes: Tensor, options: dict[str, Any], device: str
) -> AttributeScorer:
    """Train a zero-shot Relation Net on `examples`, whose class ids index `attributes`.

    The network is so biased towards the seen classes that the others would rarely be predicted.
    A penalty, chosen by cross-validation over classes, is therefore subtracted from their logits.
    """
    options = validate_options(ZeroShotRelation, DEFAULT_OPTIONS | options, "relation-zero-shot:")
    is_seen = torch.isin(torch.arange(len(attributes)), examples.y)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        learner = _train_relation_net(examples, attributes, options, device)
        penalty = 0.0
        if not is_seen.all():
            penalty = _select_seen_penalty(examples, attributes, options, device)
    return AttributeScorer(learner, attributes, penalty * is_seen, device)


def _train_relation_net(
    examples: LabelledSet, attributes: Tensor, options: dict[str, Any], device: str
) -> ZeroShotRelation:
    learner = ZeroShotRelation(examples.x.shape[1:], attributes.shape[1], **options)
    learner.set_statistics(examples.x, attributes[examples.y.unique()])
    source = AttributeSampler(examples, attributes)
    train(learner, source, SCHEDULE, device=device, description="Learning the attributes")
    return learner


def _select_seen_penalty(
    examples: LabelledSet, attributes: Tensor, options: dict[str, Any], device: str
) -> float:
    """Return the penalty that maximizes the harmonic mean of seen and unseen accuracy."""
    classes, labels = examples.y.unique(return_inverse=True)
    if len(classes) < FOLD_COUNT:
        logger.warning(
            "%d classes are too few to learn attributes from; add examples of at least %d.",
            len(classes),
            FOLD_COUNT,
        )
        return 0.0
    index_in_class = torch.zeros_like(labels)
    for label in range(len(classes)):
        index_in_class[labels == label] = torch.arange(int((labels == label).sum()))
    # The only example of a class is used for both training and validation.
    can_hold_out = labels.bincount()[labels] > 1
    folds = []
    for fold_index in range(FOLD_COUNT):
        is_seen_class = torch.arange(len(classes)) % FOLD_COUNT != fold_index
        is_seen_query = is_seen_class[labels] & (index_in_class % 5 == 0)
        is_training = is_seen_class[labels] & ~(is_seen_query & can_hold_out)
        learner = _train_relation_net(
            examples.select_rows(is_training), attributes, options, device
        )
        logits = compute_query_logits(
            learner, build_attribute_support(attributes[classes]), examples.x, device
        )
        folds.append(_FoldScores(logits, is_seen_class, is_seen_query))

    def sum_harmonic_means(penalty: float) -> float:
        total = 0.0
        for fold in folds:
            predictions = (fold.logits - penalty * fold.is_seen_class).argmax(1)
            seen_accuracy, unseen_accuracy = (
                compute_per_class_accuracies(predictions[mask], labels[mask]).mean()
                for mask in (fold.is_seen_query, ~fold.is_seen_class[labels])
            )
            total += compute_harmonic_mean(seen_accuracy, unseen_accuracy)
        return total

    return float(max(np.linspace(0, 20, 81), key=sum_harmonic_means))
