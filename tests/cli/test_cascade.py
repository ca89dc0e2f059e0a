"""The commands with a two-stage encoder, whose small backbones have random weights."""

import json
import shutil

import numpy as np
import onnx
import pytest
from helpers import COLORS, create_color_image, save_image
from tiny_cascade import CASCADE_ENCODER, CASCADE_IMAGE_SIZE, FIRST_BACKBONE, SECOND_BACKBONE

from handful import FewShotClassifier, load_image
from handful.encoders.encoder import Encoder
from handful.encoders.presets import resolve_encoder
from handful.onnx.session import open_session

pytestmark = pytest.mark.usefixtures("two_stage_encoder")


@pytest.fixture
def examples(tmp_path):
    for name, color in COLORS.items():
        for index, shade in enumerate((-30, 0, 30)):
            shaded_color = np.add(color, np.roll([shade, 0, -shade], index))
            image = create_color_image(shaded_color, index, CASCADE_IMAGE_SIZE)
            save_image(image, tmp_path / "examples" / name / f"{index}.png")
    return tmp_path / "examples"


@pytest.fixture
def examples_with_panorama(examples):
    save_image(create_color_image(COLORS["red"], 0, (900, 100)), examples / "red/panorama.png")
    return examples


@pytest.fixture
def queries(tmp_path):
    """Three typical images, three ambiguous ones, and one that is out of distribution."""
    colors = [*COLORS.values(), (120, 120, 40), (120, 40, 120), (40, 120, 120), (255, 255, 255)]
    return [
        save_image(create_color_image(color, 9, CASCADE_IMAGE_SIZE), tmp_path / f"{index}.png")
        for index, color in enumerate(colors)
    ]


@pytest.fixture
def model(handful, examples, tmp_path):
    assert handful("fit", examples, "-o", tmp_path / "model").status == 0
    return tmp_path / "model"


@pytest.fixture
def opened_backbones(model, monkeypatch):
    """The names of the backbones that are opened after `model` was fitted."""
    names = []
    open_backend = Encoder._open_backend

    def record_name(encoder, name, *arguments):
        names.append(name)
        return open_backend(encoder, name, *arguments)

    monkeypatch.setattr(Encoder, "_open_backend", record_name)
    return names


def test_predict_matches_classify_for_any_cache_state(handful, examples, queries, model):
    expected = handful("classify", examples, *queries, "--no-cache")
    assert expected.get_column("label")[:3] == list(COLORS)
    shutil.rmtree(examples)
    for paths in (queries[3:], queries, queries[::-1]):
        rows = handful("predict", model, *paths).rows
        assert sorted(rows, key=lambda row: row["path"]) == expected.rows[-len(paths) :]


def test_saved_model_stores_versioned_preset_name(model):
    assert json.loads((model / "model.json").read_text())["encoder"]["name"] == CASCADE_ENCODER


def test_report_has_weights_of_both_stages_views(model):
    weights = FewShotClassifier.load(model).review_.views
    assert {name.partition(".")[0] for name in weights} == {"dino", "mobile"}


def test_early_exit_does_not_open_second_backbone(handful, examples, model, opened_backbones):
    handful("predict", model, examples / "red/1.png")
    assert opened_backbones == [FIRST_BACKBONE]


def test_uncertain_image_opens_both_backbones(handful, queries, model, opened_backbones):
    handful("predict", model, queries[-1])
    assert opened_backbones == [FIRST_BACKBONE, SECOND_BACKBONE]


def test_add_matches_fresh_fit_without_previous_example_files(
    handful, examples, queries, model, tmp_path
):
    (tmp_path / "new").mkdir()
    (examples / "green").rename(tmp_path / "new/green")
    handful("fit", examples, "-o", tmp_path / "extended")
    shutil.rmtree(examples)
    handful("add", tmp_path / "extended", tmp_path / "new")
    expected = handful("predict", model, *queries).out
    assert handful("predict", tmp_path / "extended", *queries).out == expected != ""


@pytest.mark.parametrize("method", ["kernel-ridge", "ridge"])
def test_export_matches_predict_in_both_branches(handful, examples, queries, tmp_path, method):
    handful("fit", examples, "-o", tmp_path / "model", "--method", method)
    assert handful("export", tmp_path / "model", "-o", tmp_path / "model.onnx").status == 0
    paths = [examples / "red/1.png", *queries]
    pixels = np.stack([np.asarray(load_image(path)) for path in paths])
    session = open_session(tmp_path / "model.onnx")
    probabilities, novelty, unknown = session.run(None, {"pixels": pixels})
    estimator = FewShotClassifier.load(tmp_path / "model")
    predictions = estimator.classify(paths)
    np.testing.assert_allclose(probabilities, estimator.predict_proba(paths), atol=0.03)
    np.testing.assert_allclose(novelty, [row.novelty for row in predictions], atol=0.03)
    assert unknown.tolist() == [row.unknown for row in predictions]
    assert unknown[-1] != unknown[0]


def test_any_size_export_resizes_and_tiles_like_predict(handful, model, tmp_path):
    assert handful("export", model, "-o", tmp_path / "model.onnx", "--any-size").status == 0
    session = open_session(tmp_path / "model.onnx")
    estimator = FewShotClassifier.load(model)
    for width, height in [(300, 200), (640, 90), (60, 500), (40, 40)]:
        image = create_color_image(COLORS["red"], 0, (width, height))
        image.paste(create_color_image(COLORS["blue"], 1, (width // 3, height // 2)))
        probabilities, novelty, _ = session.run(None, {"pixels": np.asarray(image)[None]})
        np.testing.assert_allclose(probabilities, estimator.predict_proba([image]), atol=0.03)
        assert novelty[0] == pytest.approx(estimator.classify([image])[0].novelty, abs=0.02)


def test_export_uses_unsigned_weights_to_avoid_saturation(handful, model, tmp_path):
    handful("export", model, "-o", tmp_path / "model.onnx")
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    [scan] = (node for node in nodes if node.op_type == "Scan")
    body = onnx.helper.get_node_attr_value(scan, "body")
    types = {tensor.name: tensor.data_type for tensor in body.initializer}
    weight_types = {types[node.input[1]] for node in body.node if node.op_type == "MatMulInteger"}
    assert weight_types == {onnx.TensorProto.UINT8}


def test_embed_concatenates_and_normalizes_all_views(handful, examples_with_panorama, tmp_path):
    assert handful("embed", examples_with_panorama, "-o", tmp_path / "features.npz").status == 0
    features = np.load(tmp_path / "features.npz")["features"]
    assert features.shape == (10, 4 * 32 + 576 + 96)
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-4)


def test_evaluate_gives_same_accuracy_for_images_and_embeddings(
    handful, examples_with_panorama, tmp_path
):
    pytest.importorskip("torch")
    handful("embed", examples_with_panorama, "-o", tmp_path / "features.npz")
    options = ("--ways=3", "--queries=2", "--episodes=5", "--json")
    image_accuracy, embedding_accuracy = (
        json.loads(handful("evaluate", source, *options).out)[0]["accuracy"]
        for source in (examples_with_panorama, tmp_path / "features.npz")
    )
    assert image_accuracy == embedding_accuracy > 0.8


def test_report_accepts_tiled_example(handful, examples_with_panorama, photos, tmp_path):
    result = handful("classify", examples_with_panorama, photos, "--report", tmp_path / "r.html")
    assert result.status == 0, result.err


def test_preset_rejects_input_size(handful, examples):
    result = handful("classify", examples, examples, "--encoder", "default@448")
    assert result.status == 2
    assert "dinov2-small@448" in result.err


def test_single_backbone_alias_accepts_input_size():
    assert resolve_encoder("dinov2-small@448") == "vit_small_patch14_dinov2.lvd142m@448"
