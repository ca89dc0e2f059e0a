"""Checks of every registered method after training to convergence, which they share."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from contract_helpers import DATA, METHOD_NAMES, SAMPLER, build_method, get_converged_learner
from research_helpers import compute_logits, make_pattern_images

from handful import Support, evaluate
from handful.core.examples import EncodedExamples
from handful.core.inference import run_predictor
from handful.core.predictor import FitRequest
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW, ImageFeatures
from handful.export.exporter import export_model
from handful.heads.selection import require_savable
from handful.onnx.session import open_session
from handful.pipeline.fitting import fit_encoded_examples
from handful.registry import MethodChoice
from handful.research.adapters.learner_head import LearnerHead
from handful.serialization.storage import load_model, save_model
from handful.utils.errors import SettingError

pytestmark = pytest.mark.parametrize("method_name", METHOD_NAMES)


def test_training_improves_accuracy(method_name):
    learner = get_converged_learner(method_name)
    torch.manual_seed(0)
    initial_learner = build_method(method_name)
    initial_learner.mark_trained()
    initial_scores = evaluate(initial_learner, SAMPLER, 48, "cpu")
    scores = evaluate(learner, SAMPLER, 48, "cpu")
    improvement = scores.minus(initial_scores)
    assert scores.accuracy > 0.85
    assert improvement.mean > improvement.ci95


def test_random_labels_produce_chance_accuracy(method_name):
    """Detect a leak of the query labels into the predictions."""
    images = make_pattern_images(class_count=1, class_size=480, image_size=24, noise=3)
    data = replace(images, y=torch.arange(480) % 12, classes=DATA.classes)
    scores = evaluate(get_converged_learner(method_name), SAMPLER.with_data(data), 32, "cpu")
    assert scores.accuracy == pytest.approx(1 / 3, abs=0.1)


def test_one_shot_class_is_predicted_despite_imbalanced_support(method_name):
    """Use each class in turn as the one-shot class, since a single image may be an outlier."""
    class_starts = 25 * torch.arange(12)[:, None]
    support_rows = (class_starts + torch.tensor([0, 25, 26, 27, *range(50, 70)])) % len(DATA.x)
    query_offsets = torch.tensor([*range(20, 25), *range(45, 50), *range(70, 75)])
    queries = DATA.x[(class_starts + query_offsets) % len(DATA.x)]
    support = Support(DATA.x[support_rows], DATA.y[support_rows[0]].repeat(12, 1), 3)
    predictions = compute_logits(get_converged_learner(method_name), support, queries).argmax(2)
    is_recognised = (predictions[:, :5] == 0).sum(1) >= 3
    assert is_recognised.sum() >= 4


def test_head_round_trips_through_save_and_onnx_unless_rejected(method_name, tmp_path):
    choice = MethodChoice.from_string(method_name)
    backbone, learner = build_method(method_name).split()
    if learner.traits.from_attributes:
        pytest.skip("The support set consists of attributes, not images.")
    if backbone is None or learner.traits.transductive:
        learner.mark_trained()
        head = LearnerHead(learner, "cpu", on_pixels=backbone is None)
        with pytest.raises(SettingError, match="cannot be saved"):
            require_savable(choice, head.traits)
        return

    # An untrained head has almost uniform outputs, which would match within any tolerance.
    backbone, learner = copy.deepcopy(get_converged_learner(method_name)).split()
    head = LearnerHead(learner, "cpu", on_pixels=False)
    with torch.no_grad():
        features = ImageFeatures({DEFAULT_VIEW: backbone(DATA.x[:75]).contiguous().numpy()})
    labels = DATA.y[:75].numpy()
    is_support = np.arange(75) % 25 < 3
    examples = EncodedExamples(features[is_support], labels[is_support], [""] * 9, [""] * 9)
    # The encoder is never loaded. It marks the features as images', which may be feature maps.
    request = FitRequest(Encoder.from_name("fast"), [{DEFAULT_VIEW: 1}], head, examples)
    model = replace(fit_encoded_examples(request, choice), encoder=None)
    expected = run_predictor(model.predictor, features).probabilities
    assert (expected.argmax(1) == labels).mean() > 0.7

    save_model(model, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    np.testing.assert_allclose(
        run_predictor(loaded.predictor, features).probabilities, expected, atol=2e-3
    )

    export_model(loaded, tmp_path / "model.onnx")
    exported = open_session(tmp_path / "model.onnx").run(None, features.views)[0]
    # For a support row, the exported graph returns the stored label instead of the head's output.
    np.testing.assert_allclose(exported[~is_support], expected[~is_support], atol=2e-3)
