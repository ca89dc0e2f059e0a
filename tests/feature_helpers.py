"""Synthetic feature vectors, and classifiers that are fitted to them without an encoder pass."""

from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pytest

from handful import FewShotClassifier
from handful.classification.cascade import CascadeClassifier
from handful.core.arrays import normalize_features, rank_within_class
from handful.core.examples import EncodedExamples
from handful.core.head import TrainingSet
from handful.core.predictor import FitRequest
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW, ImageFeatures
from handful.heads.kernel_ridge import KernelRidgeHead

FEATURE_COUNT = 64
# The view priors of a cascade with two stages, for `create_views`.
FIRST_STAGE = {"cheap": 1.0, "uninformative": 1.0}
SECOND_STAGE = FIRST_STAGE | {"expensive": 2.0}

requires_torch = pytest.mark.skipif(not find_spec("torch"), reason="The method needs torch.")


class FeatureTask(NamedTuple):
    """The examples' features and labels, and those of the queries."""

    features: np.ndarray
    labels: np.ndarray
    queries: np.ndarray
    targets: np.ndarray


def create_clusters(class_count=4, class_size=6, noise=0.5, seed=0):
    """Return features and ascending labels, with one Gaussian cluster of std `noise` per class."""
    generator = np.random.default_rng(seed)
    labels = np.arange(class_count).repeat(class_size)
    centers = generator.normal(size=(class_count, FEATURE_COUNT))
    features = centers[labels] + noise * generator.normal(size=(len(labels), FEATURE_COUNT))
    return features.astype(np.float32), labels


def create_task(noise, shots=5, ways=5, queries_per_class=20, seed=0):
    """Return a task of Gaussian clusters. `shots` is a number, or a list cycled over classes."""
    shots = np.resize(shots, ways)
    features, labels = create_clusters(ways, shots.max() + queries_per_class, noise, seed)
    ranks = rank_within_class(labels)
    is_example = ranks < shots[labels]
    is_query = ranks >= shots.max()
    return FeatureTask(
        features[is_example], labels[is_example], features[is_query], labels[is_query]
    )


def create_views(row_count, noise_by_view, seed):
    """Return features and labels of 5 classes, which have independent centers in each view."""
    labels = np.arange(row_count) % 5
    views = {}
    for index, (view, noise) in enumerate(noise_by_view.items()):
        centers = np.random.default_rng(index).normal(size=(5, 48))
        offsets = noise * np.random.default_rng([index, seed]).normal(size=(row_count, 48))
        views[view] = normalize_features(centers[labels] + offsets, np.float32)
    return ImageFeatures(views), labels


def create_training_set(features, class_indices, groups=None):
    groups = np.arange(len(class_indices)) if groups is None else np.array(groups)
    views = ImageFeatures({DEFAULT_VIEW: features})
    return TrainingSet(views, np.array(class_indices), groups, {DEFAULT_VIEW: 1})


def create_examples(features, labels):
    """Return `EncodedExamples` of images that have no files."""
    names = [f"example {row}" for row in range(len(labels))]
    return EncodedExamples(features, np.array(labels), names, [""] * len(labels))


def create_request(examples, stage_priors, **fields):
    """Return a `FitRequest` for the default head. Its encoder is never loaded."""
    encoder = Encoder.from_name("default")
    return FitRequest(encoder, stage_priors, KernelRidgeHead(), examples, **fields)


def fit_estimator(features, labels, method=None):
    return FewShotClassifier(None, method).fit(features, labels)


def fit_cascade(noise_by_view, stage_priors=(FIRST_STAGE, SECOND_STAGE), shots=6, seed=1):
    """Return a classifier that is fitted to `create_views`, and its cross-validation report."""
    examples = create_examples(*create_views(5 * shots, noise_by_view, seed))
    return CascadeClassifier.fit(create_request(examples, stage_priors))


def compute_unknown_rate(predictions):
    return np.mean([prediction.unknown for prediction in predictions])
