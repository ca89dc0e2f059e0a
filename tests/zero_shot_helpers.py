"""Synthetic image and text embeddings, in which a class's images and its name share one axis."""

import re

import numpy as np
import safetensors.numpy
from feature_helpers import create_examples, create_request

from handful.core.arrays import l2_normalize, normalize_features
from handful.core.class_descriptions import ClassDescriptions, convert_to_words
from handful.core.inference import run_predictor
from handful.core.state import PredictorState
from handful.encoders.features import ImageFeatures
from handful.zero_shot.text_classifier import TextClassifier

CLASSES = np.array(list("abcdef"))
FEATURE_COUNT = 96
FIRST_VIEW = "dino.class"
TEXT_VIEW = "siglip.pool"
STAGE_PRIORS = [{FIRST_VIEW: 1.0}, {FIRST_VIEW: 1.0, TEXT_VIEW: 2.0}]
AXES = np.eye(FEATURE_COUNT)
IMAGE_AXIS = AXES[-1]
TEXT_AXIS = AXES[-2]


def create_text_vectors(directions):
    return normalize_features(TEXT_AXIS + 0.08 * IMAGE_AXIS + directions, np.float32)


# As with SigLIP 2, an image's cosine is about 0.13 with its class name and 0.05 with another.
NAME_VECTORS = create_text_vectors(0.25 * AXES[:6])
# The embeddings of names that do not describe their images, such as product codes.
UNRELATED_VECTORS = create_text_vectors(0.25 * AXES[20:26])


def create_image_features(class_indices, seed, noise=0.11):
    generator = np.random.default_rng(seed)
    centers = IMAGE_AXIS + 0.5 * AXES[np.array(class_indices, np.intp)]
    views = {}
    for view in (FIRST_VIEW, TEXT_VIEW):
        offsets = noise * generator.normal(size=centers.shape) * (1 - TEXT_AXIS)
        views[view] = l2_normalize(np, (centers + offsets).astype(np.float32))
    return ImageFeatures(views)


def create_class_examples(class_indices, shots, noise=0.11):
    """Return `shots` examples of each of `CLASSES[class_indices]`."""
    indices = np.repeat(np.array(class_indices, np.intp), shots)
    return create_examples(create_image_features(indices, 0, noise), CLASSES[indices])


def create_relabelled_examples(class_indices, labels):
    """Return one example on each axis in `class_indices`, with the corresponding label."""
    return create_examples(create_image_features(class_indices, 0), labels)


def create_descriptions(vectors=NAME_VECTORS):
    """Return the first `len(vectors)` of `CLASSES`, each described by its name."""
    classes = CLASSES[: len(vectors)]
    return ClassDescriptions(classes, classes.tolist(), vectors)


def embed_by_last_word(texts_by_class):
    """Embed each text as its last class word, such as `aaa`. Like SigLIP 2, ignore negation."""
    classes = sorted(texts_by_class)
    texts = [texts_by_class[name] or convert_to_words(name) for name in classes]
    letters = [re.findall("[a-f]{3}", text.lower())[-1][0] for text in texts]
    return ClassDescriptions(np.array(classes), texts, NAME_VECTORS[CLASSES.searchsorted(letters)])


TARGETS = np.arange(6).repeat(50)
QUERIES = create_image_features(TARGETS, seed=99)
NO_EXAMPLES = create_class_examples([], 0)
EXAMPLE_SETS = {
    "no examples": NO_EXAMPLES,
    "all classes": create_class_examples(range(6), 3),
    "some classes": create_class_examples([1, 3, 4], 3),
    "one example": create_class_examples([2], 1),
    "one class": create_class_examples([2], 12),
}

MERGED_DESCRIPTIONS = create_descriptions().rename_class("a", "c")
MERGED_EXAMPLE_SETS = {
    "no examples": NO_EXAMPLES,
    "some classes": create_relabelled_examples([2, 2], list("cc")),
    "all classes": create_relabelled_examples([1, 2, 3, 4, 5] * 2, list("bcdef" * 2)),
}
NEGATED_DESCRIPTIONS = embed_by_last_word(dict.fromkeys(["aaa", "not aaa", "bbb"], ""))
NEGATED_EXAMPLE_SETS = {
    "no examples": NO_EXAMPLES,
    "some classes": create_relabelled_examples([0], ["aaa"]),
    "all classes": create_relabelled_examples([0, 1, 2] * 2, ["aaa", "bbb", "not aaa"] * 2),
}


def create_text_request(examples=NO_EXAMPLES, descriptions=None, **fields):
    descriptions = descriptions or create_descriptions()
    return create_request(examples, STAGE_PRIORS, descriptions=descriptions, **fields)


def fit_text_classifier(examples=NO_EXAMPLES, descriptions=None):
    return TextClassifier.fit(create_text_request(examples, descriptions))[0]


def reload_classifier(classifier, examples=NO_EXAMPLES):
    """Restore `classifier` from its state, after a round trip of the arrays through safetensors."""
    state = classifier.get_state()
    arrays = {name: np.asarray(array, order="C") for name, array in state.arrays.items()}
    state = PredictorState(state.fields, safetensors.numpy.load(safetensors.numpy.save(arrays)))
    return TextClassifier.from_state(state, classifier.info.classes, examples, None)


def predict_labels(classifier):
    """Return the label of each of `QUERIES`, or "unknown"."""
    batch = run_predictor(classifier, QUERIES)
    return np.where(batch.unknown, "unknown", classifier.info.classes[batch.label_indices])


def compute_recalls(classifier):
    """Return the recall of each of `CLASSES` on `QUERIES`."""
    is_correct = run_predictor(classifier, QUERIES).label_indices == TARGETS
    return is_correct.reshape(len(CLASSES), -1).mean(1)
