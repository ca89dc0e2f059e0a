"""Classification by class names, with examples of all, some or none of the classes."""

import numpy as np
import pytest
from feature_helpers import create_request
from zero_shot_helpers import (
    AXES,
    CLASSES,
    EXAMPLE_SETS,
    FIRST_VIEW,
    IMAGE_AXIS,
    NAME_VECTORS,
    QUERIES,
    STAGE_PRIORS,
    TEXT_VIEW,
    UNRELATED_VECTORS,
    compute_recalls,
    create_class_examples,
    create_descriptions,
    create_text_request,
    fit_text_classifier,
)

from handful.classification.cascade import CascadeClassifier
from handful.core.arrays import normalize_features
from handful.core.class_descriptions import ClassDescriptions
from handful.core.inference import run_predictor
from handful.encoders.features import ImageFeatures
from handful.outputs.diagnostics import describe_fit
from handful.pipeline.fitting import fit_encoded_examples
from handful.registry import MethodChoice
from handful.utils.errors import InputError
from handful.zero_shot.text_classifier import TextClassifier


def fit_without_names(examples):
    return CascadeClassifier.fit(create_request(examples, STAGE_PRIORS))[0]


@pytest.fixture(scope="module", params=EXAMPLE_SETS)
def classifier(request):
    return fit_text_classifier(EXAMPLE_SETS[request.param])


def test_every_class_has_high_recall_with_or_without_examples(classifier):
    assert compute_recalls(classifier).min() > 0.8


def test_out_of_distribution_images_are_unknown(classifier):
    vectors = normalize_features(AXES[30:60] + 0.2 * IMAGE_AXIS, np.float32)
    features = ImageFeatures({FIRST_VIEW: vectors, TEXT_VIEW: vectors})
    assert run_predictor(classifier, features).unknown.all()


def test_images_of_known_classes_are_rarely_unknown(classifier):
    stage = classifier.text_stage
    novelty = stage.compute_scores(np, QUERIES.views).novelty
    assert (novelty > stage.novelty_threshold).mean() < 0.2


def test_names_improve_one_shot_accuracy():
    examples = create_class_examples(range(6), 1)
    baseline_accuracy = compute_recalls(fit_without_names(examples)).mean()
    assert compute_recalls(fit_text_classifier(examples)).mean() > baseline_accuracy + 0.1


@pytest.mark.parametrize("shots", [1, 4])
@pytest.mark.parametrize(
    "vectors", [UNRELATED_VECTORS, np.roll(NAME_VECTORS, 1, 0)], ids=["unrelated", "permuted"]
)
def test_names_that_contradict_examples_are_ignored(vectors, shots):
    examples = create_class_examples(range(6), shots)
    classifier = fit_text_classifier(examples, create_descriptions(vectors))
    actual = run_predictor(classifier, QUERIES).probabilities
    expected = run_predictor(fit_without_names(examples), QUERIES).probabilities
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    assert classifier.get_diagnostics(examples)[0].code == "names_ignored"


def test_classes_with_only_examples_mix_with_classes_with_only_names():
    descriptions = create_descriptions(np.concatenate([UNRELATED_VECTORS[:3], NAME_VECTORS[3:]]))
    recalls = compute_recalls(fit_text_classifier(create_class_examples(range(3), 5), descriptions))
    assert recalls[:3].mean() > 0.7
    assert recalls[3:].mean() > 0.7


def test_class_without_examples_disables_early_exit():
    assert len(fit_text_classifier(create_class_examples(range(5), 3)).cascade) == 1


def test_reliable_names_raise_exit_margin():
    examples = EXAMPLE_SETS["all classes"]
    baseline_margin = fit_without_names(examples).stages[0].exit_rule.min_margin
    assert fit_text_classifier(examples).early_stages[0].exit_rule.min_margin > baseline_margin


def test_accuracy_is_estimated_if_every_class_has_examples():
    _, report = TextClassifier.fit(create_text_request(create_class_examples(range(6), 5)))
    assert report.accuracy > 0.9


@pytest.mark.parametrize("class_count", [0, 5])
def test_accuracy_is_not_estimated_if_class_lacks_examples(class_count):
    request = create_text_request(create_class_examples(range(class_count), 5))
    model = fit_encoded_examples(request, MethodChoice.from_string("kernel-ridge"))
    assert model.report.accuracy is None
    assert any("accuracy cannot be estimated" in line for line in describe_fit(model))


@pytest.mark.parametrize(
    ("example_set", "expected"),
    [("no examples", False), ("some classes", False), ("all classes", True)],
)
def test_confidence_requires_examples_of_every_class(example_set, expected):
    assert fit_text_classifier(EXAMPLE_SETS[example_set]).info.has_confidence is expected


def test_fit_rejects_equal_descriptions_without_examples():
    descriptions = ClassDescriptions(CLASSES[:2], ["A hat", "a  hat"], NAME_VECTORS[:2])
    with pytest.raises(InputError, match=r"'a' and 'b' have no examples and the same .*'a hat'"):
        fit_text_classifier(descriptions=descriptions)
