"""Negative examples in a model with classes that have only a name."""

import pytest
from zero_shot_helpers import (
    NAME_VECTORS,
    TARGETS,
    TEXT_VIEW,
    create_class_examples,
    create_descriptions,
    create_image_features,
    create_text_request,
    fit_text_classifier,
)

from handful.core.inference import run_predictor
from handful.pipeline.fitting import fit_encoded_examples
from handful.registry import MethodChoice

LOW_NOISE_QUERIES = create_image_features(TARGETS, seed=99, noise=0.05)


def flag_negatives(classifier, negatives, features):
    """Return a mask of the rows of `features` that are predicted as the negative class."""
    batch = run_predictor(classifier.derive_negative_classifier(negatives), features)
    return batch.label_indices == len(classifier.info.classes)


@pytest.mark.parametrize("class_indices", [[], [1, 3]], ids=["no examples", "some classes"])
def test_negative_examples_flag_unlisted_class(class_indices):
    examples = create_class_examples(class_indices, 3)
    classifier = fit_text_classifier(examples, create_descriptions(NAME_VECTORS[:5]))
    negatives = create_class_examples([5], 10, noise=0.05)
    is_negative = flag_negatives(classifier, negatives, LOW_NOISE_QUERIES)
    assert is_negative[TARGETS == 5].mean() > 0.6
    assert is_negative[TARGETS < 5].mean() < 0.02


def test_single_negative_example_flags_only_near_duplicates():
    classifier = fit_text_classifier()
    negatives = create_class_examples([5], 1, noise=0.05)
    assert flag_negatives(classifier, negatives, negatives.features).all()
    assert not flag_negatives(classifier, negatives, LOW_NOISE_QUERIES).any()


def test_names_only_model_recognizes_negative_examples_from_text_view():
    negatives = create_class_examples([5], 3)
    request = create_text_request(negatives=negatives)
    model = fit_encoded_examples(request, MethodChoice.from_string("kernel-ridge"))
    assert model.predict(negatives.features.select_views([TEXT_VIEW])).unknown.all()
