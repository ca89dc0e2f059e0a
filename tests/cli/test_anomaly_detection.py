"""Anomaly detection and heat maps, with a small patch network that has random weights."""

import json
import shutil

import numpy as np
import pytest
from helpers import TILE_SIZE, create_good_images, create_surface_image, save_image
from PIL import Image

from handful import FewShotClassifier
from handful.onnx.session import open_session
from handful.outputs.heatmaps import get_heatmap_names
from handful.serialization.storage import load_model

pytestmark = pytest.mark.usefixtures("tiny_patch_network")

EXPECTED_VERDICTS = ["reject", "reject", "pass", "pass"]


def write_defects(directory, seeds):
    """Write one image with a defect for each seed, and return the parent of `directory`."""
    for seed in seeds:
        save_image(create_surface_image(seed, (0.5, 0.5)), directory / f"{seed}.png")
    return directory.parent


def parse_floats(result, column):
    return [float(cell) for cell in result.get_column(column)]


def compute_pixel_differences(first_path, second_path):
    first, second = (np.asarray(Image.open(path), float) for path in (first_path, second_path))
    return np.abs(first - second).sum(2)


@pytest.fixture
def good_examples(tmp_path):
    for index, image in enumerate(create_good_images(8)):
        save_image(image, tmp_path / "good/ok" / f"{index}.png")
    return tmp_path / "good"


@pytest.fixture
def queries(tmp_path):
    """Two images with a defect in `bad`, and two without in `fine`, under the same file names."""
    directory = tmp_path / "queries"
    for index, center in enumerate([(0.2, 0.7), (0.8, 0.3)]):
        save_image(create_surface_image(20 + index, center), directory / "bad" / f"{index}.png")
        save_image(create_surface_image(30 + index), directory / "fine" / f"{index}.png")
    return directory


@pytest.fixture
def model(handful, good_examples, tmp_path):
    assert handful("fit", good_examples, "-o", tmp_path / "model").status == 0
    return tmp_path / "model"


@pytest.fixture
def defect_examples(tmp_path):
    return write_defects(tmp_path / "defects/stain", [40])


def test_single_class_marks_defects_unknown(handful, good_examples, queries):
    result = handful("classify", good_examples, queries)
    assert result.get_column("unknown") == ["true", "true", "false", "false"]
    assert result.get_column("verdict") == EXPECTED_VERDICTS
    assert set(result.get_column("label")) == {"ok"}
    assert set(result.get_column("confidence")) == {""}


def test_single_class_reports_false_positive_rate_instead_of_accuracy(
    handful, good_examples, queries
):
    messages = handful("classify", good_examples, queries).err
    assert "5% of good images" in messages
    assert "should be right" not in messages


def test_predict_matches_classify_without_example_files(handful, good_examples, queries, model):
    expected = handful("classify", good_examples, queries)
    shutil.rmtree(good_examples)
    assert handful("predict", model, queries).out == expected.out != ""


def test_unreadable_image_does_not_affect_other_rows(handful, model, queries):
    expected = handful("predict", model, queries)
    (queries / "bad/0a.png").write_text("no image")
    result = handful("predict", model, queries)
    assert (result.status, result.out) == (1, expected.out)
    assert "0a.png" in result.err


def test_heat_map_highlights_only_defect(handful, model, queries, tmp_path):
    maps = tmp_path / "maps"
    assert handful("predict", model, queries, "--heatmaps", maps).status == 0
    defective = compute_pixel_differences(maps / "bad/0.png.heatmap.png", queries / "bad/0.png")
    good = compute_pixel_differences(maps / "fine/0.png.heatmap.png", queries / "fine/0.png")
    assert defective[int(0.7 * TILE_SIZE), int(0.2 * TILE_SIZE)] > 200
    assert defective[: TILE_SIZE // 3, TILE_SIZE // 2 :].mean() < 5
    assert good.mean() < 15


def test_heat_maps_are_excluded_from_inputs(handful, model, queries):
    for _ in range(2):
        assert len(handful("predict", model, queries, "--heatmaps", queries / "maps").rows) == 4


def test_heat_map_names_do_not_collide():
    paths = ["a/1.png", "a/1.jpg", "b/1.png"]
    names = [name.as_posix() for name in get_heatmap_names(paths)]
    assert names == [f"{path}.heatmap.png" for path in paths]


def test_classifier_writes_heat_maps(handful, examples, queries, tmp_path):
    handful("fit", examples, "-o", tmp_path / "model")
    result = handful("predict", tmp_path / "model", queries, "--heatmaps", tmp_path / "maps")
    assert result.status == 0
    assert len(list((tmp_path / "maps").rglob("*.png"))) == 4


def test_classifier_heat_maps_require_example_files(handful, examples, queries, tmp_path):
    handful("fit", examples, "-o", tmp_path / "model")
    shutil.rmtree(examples)
    result = handful("predict", tmp_path / "model", queries, "--heatmaps", tmp_path / "maps")
    assert result.status == 1
    assert "moved or changed" in result.err


@pytest.mark.parametrize("example_count", [1, 3])
def test_too_few_examples_warn_but_rank_defects(handful, good_examples, queries, example_count):
    for path in sorted((good_examples / "ok").iterdir())[example_count:]:
        path.unlink()
    result = handful("classify", good_examples, queries)
    novelty = parse_floats(result, "novelty")
    assert "too few distinct examples" in result.err
    assert min(novelty[:2]) > max(novelty[2:])


def test_false_positive_rate_sets_saved_threshold(handful, good_examples, model, tmp_path):
    handful("fit", good_examples, "-o", tmp_path / "strict", "--false-alarms", 0.4)
    default_model = load_model(model)
    strict_threshold = load_model(tmp_path / "strict").predictor.detector.threshold
    assert strict_threshold.value < default_model.predictor.detector.threshold.value
    adjusted_model = default_model.with_decision_options(false_positive_rate=0.4)
    assert adjusted_model.predictor.detector.threshold == strict_threshold


def test_outlier_among_good_examples_is_reported(handful, good_examples, queries):
    save_image(create_surface_image(50, (0.5, 0.5)), good_examples / "ok/stained.png")
    messages = handful("classify", good_examples, queries).err
    assert "check that they are good" in messages
    assert "stained.png" in messages
    assert "1.png" not in messages


def test_defect_examples_change_labels_but_not_novelty_or_verdicts(
    handful, model, queries, defect_examples
):
    before = handful("predict", model, queries)
    assert handful("add", model, defect_examples).status == 0
    after = handful("predict", model, queries)
    assert after.get_column("label") == ["stain", "stain", "ok", "ok"]
    assert after.get_column("novelty") == before.get_column("novelty")
    assert after.get_column("verdict") == before.get_column("verdict") == EXPECTED_VERDICTS


def test_add_defect_examples_matches_good_option(
    handful, good_examples, model, queries, defect_examples
):
    handful("add", model, defect_examples)
    shutil.copytree(defect_examples / "stain", good_examples / "stain")
    expected = handful("classify", good_examples, queries, "--good", "ok", "--probabilities")
    assert handful("predict", model, queries, "--probabilities").out == expected.out != ""


def test_export_with_cropping_encoder_approximates_predict(
    handful, model, queries, defect_examples, tmp_path
):
    handful("add", model, defect_examples)
    expected = handful("predict", model, queries, "--probabilities")
    assert handful("export", model, "-o", tmp_path / "model.onnx").status == 0
    pixels = np.stack([Image.open(path) for path in expected.get_column("path")])
    session = open_session(tmp_path / "model.onnx")
    probabilities, novelty, _, verdicts = session.run(None, {"pixels": pixels})
    assert verdicts.tolist() == expected.get_column("verdict")
    assert novelty == pytest.approx(parse_floats(expected, "novelty"), rel=0.01)
    # The graph takes whole tiles, so it omits the center crop of the classifier's encoder.
    assert probabilities[:, 0] == pytest.approx(parse_floats(expected, "probability_ok"), abs=0.1)


def test_rename_preserves_good_class(model):
    estimator = FewShotClassifier.load(model).add([create_surface_image(40, (0.5, 0.5))], ["stain"])
    assert estimator.rename("ok", "zero defects").info()["good"] == "zero defects"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--good", "reed"], "Did you mean 'red'"),
        (["--false-alarms", "0.1"], "needs a good class"),
        (["--good", "red", "--false-alarms", "5"], "between 0 and 0.5"),
    ],
)
def test_invalid_option_is_rejected(handful, examples, photos, options, message):
    result = handful("classify", examples, photos, *options)
    assert result.status == 2
    assert message in result.err


def test_transductive_method_is_rejected(handful, examples, photos):
    pytest.importorskip("torch")
    result = handful("classify", examples, photos, "--good", "red", "--method", "tim")
    assert result.status == 2
    assert "cannot be used for anomaly detection" in result.err


def test_evaluate_scores_verdicts(handful, model, queries):
    (queries / "fine").rename(queries / "ok")
    (queries / "ok/0.png").rename(queries / "bad/mislabelled.png")
    [result] = json.loads(handful("evaluate", model, "--data", queries, "--json").out)
    assert (result["images"], result["accuracy"]) == (4, 0.75)
    assert result["metrics"]["confusions"] == [{"class": "bad", "taken_for": "ok", "images": 1}]


def test_editing_good_class_matches_fresh_fit(handful, model, good_examples, queries):
    (good_examples / "ok/0.png").unlink()
    handful("remove", model, "--example", good_examples / "ok/0.png")
    handful("rename", model, "ok", "intact")
    (good_examples / "ok").rename(good_examples / "intact")
    expected = handful("classify", good_examples, queries).rows
    assert handful("predict", model, queries).rows == expected != []


def test_confirmed_rejects_become_negative_examples(handful, model, queries, tmp_path):
    table = tmp_path / "results.csv"
    handful("predict", model, queries / "bad", "-o", table)
    # The last column is `checked`.
    table.write_bytes(table.read_bytes().replace(b",\r\n", b",x\r\n").replace(b",\n", b",x\n"))
    assert "8 examples and 2 negative examples" in handful("add", model, table).err
    new_defect = save_image(create_surface_image(60, (0.5, 0.5)), tmp_path / "unseen.png")
    result = handful("predict", model, queries, new_defect)
    assert result.get_column("verdict") == [*EXPECTED_VERDICTS, "reject"]


def test_high_reject_rate_warns_of_distribution_shift(handful, model, tmp_path):
    defects = write_defects(tmp_path / "shifted/images", range(50, 56))
    assert "set-up seems to have changed" in handful("predict", model, defects).err


def test_moderate_reject_rate_does_not_warn(handful, model, queries, good_examples):
    result = handful("predict", model, queries, good_examples)
    assert result.status == 0
    assert "set-up" not in result.err


def test_remove_fails_atomically_if_good_example_file_is_missing(handful, good_examples, tmp_path):
    write_defects(good_examples / "crack", [40, 41])
    handful("fit", good_examples, "-o", tmp_path / "classifier")
    (good_examples / "ok/3.png").unlink()
    result = handful("remove", tmp_path / "classifier", "--class", "crack")
    assert result.status == 1
    assert "3.png" in result.err
    assert "2.png" not in result.err
    assert len(load_model(tmp_path / "classifier").examples) == 10


def test_remove_rejects_leaving_only_defect_class(handful, model, defect_examples):
    handful("add", model, defect_examples)
    result = handful("remove", model, "--class", "ok")
    assert result.status == 1
    assert "would then pass" in result.err


@pytest.mark.usefixtures("global_anomaly_scores")
def test_edits_preserve_explicit_good_class_with_global_scores(handful, examples, tmp_path):
    model = tmp_path / "model"
    handful("fit", examples, "-o", model, "--good", "red", "--false-alarms", 0.2)
    handful("rename", model, "green", "lime")
    handful("remove", model, "--class", "blue")
    info = json.loads(handful("info", model, "--json").out)
    assert (info["classes"], info["good"], info["false_alarms"]) == (["lime", "red"], "red", 0.2)
