"""Classification from class names, with a fake text tower that embeds three color words."""

import json
import shutil
import zlib

import numpy as np
import pytest
from helpers import COLORS, create_color_image, save_image, write_classes

from handful import FewShotClassifier
from handful.core.arrays import normalize_features
from handful.encoders import text
from handful.encoders.embedding import embed_images
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW
from handful.onnx.session import open_session
from handful.zero_shot import text_embedding

EXPECTED_LABELS = ["blue"] * 2 + ["green"] * 2 + ["red"] * 2


class FakeTextTower:
    """Embeds a color word orthogonally to the images of the other colors.

    Any other text is orthogonal to the images of all colors.

    Attributes:
        encoded_texts: Every text that was passed to `encode`.
    """

    def __init__(self):
        images = [create_color_image(color, 50) for color in COLORS.values()]
        self._features = normalize_features(embed_images(Encoder.from_name("default"), images))
        self._dual_basis = np.linalg.pinv(self._features)
        self.encoded_texts = []

    def encode(self, texts, *, use_cache):
        self.encoded_texts += texts
        return normalize_features(np.array([*map(self._embed_text, texts)])).astype(np.float32)

    def _embed_text(self, prompt):
        for name, vector in zip(COLORS, self._dual_basis.T, strict=True):
            if name in prompt:
                return vector
        noise = np.random.default_rng(zlib.crc32(prompt.encode())).normal(size=64)
        return noise - self._dual_basis @ self._features @ noise


@pytest.fixture(autouse=True)
def text_tower(tiny_encoder, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_embedding, "_POOLED_VIEW", DEFAULT_VIEW)
    monkeypatch.setattr(text, "SIGLIP2_TEXT", FakeTextTower())
    return text.SIGLIP2_TEXT


@pytest.fixture
def names_file(tmp_path):
    """The three colors, with a byte order mark, CRLF line endings, a blank line and a duplicate."""
    path = tmp_path / "colors.txt"
    path.write_bytes(b"\xef\xbb\xbfred\r\n\r\ngreen\r\nblue\r\nred\r\n")
    return path


@pytest.fixture
def partial_examples(examples):
    """Examples in which the class green has only its name."""
    delete_images(examples / "green")
    return examples


@pytest.fixture(params=["names_file", "examples", "partial_examples"])
def source_arguments(request):
    """The arguments for names alone, with examples of every class, or with examples of some."""
    path = request.getfixturevalue(request.param)
    return [path] if request.param == "names_file" else [path, "--names"]


@pytest.fixture
def predict_labels(handful, photos):
    """A function that returns the labels that the directory `model` predicts for `photos`."""
    return lambda: handful("predict", "model", photos).get_column("label")


def delete_images(directory):
    for path in directory.iterdir():
        path.unlink()


def test_names_alone_predict_labels(handful, names_file, photos):
    assert handful("classify", names_file, photos).get_column("label") == EXPECTED_LABELS


def test_names_alone_give_no_accuracy_estimate(handful, names_file, photos):
    messages = handful("classify", names_file, photos).err
    assert "accuracy cannot be estimated" in messages
    assert "should be right" not in messages


def test_description_replaces_name_as_text(handful, names_file, photos):
    names_file.write_text("A1: something red\nA2: something green\nA3: something blue")
    labels = handful("classify", names_file, photos).get_column("label")
    assert labels == ["A3", "A3", "A2", "A2", "A1", "A1"]


def test_names_file_accepts_comma_separated_line(handful, names_file, photos):
    names_file.write_text("red, green, blue")
    assert handful("classify", names_file, photos).get_column("label") == EXPECTED_LABELS


def test_negated_name_predicts_complement(handful, names_file, photos):
    names_file.write_text("red\nnot red")
    result = handful("classify", names_file, photos)
    assert result.get_column("label") == ["not red"] * 4 + ["red"] * 2
    assert "a class negates another: not red" in result.err


def test_uninformative_names_do_not_change_predictions(handful, photos, tmp_path):
    examples = write_classes(tmp_path / "codes", dict(zip("ABC", COLORS.values(), strict=True)))
    result = handful("classify", examples, photos, "--names")
    assert result.rows == handful("classify", examples, photos).rows != []
    assert "names are not used" in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--encoder", "fast"], "only by SigLIP 2"), (["--method", "ridge"], "the default method")],
)
def test_unsupported_option_is_rejected_before_encoding_text(
    handful, names_file, photos, text_tower, options, message
):
    result = handful("classify", names_file, photos, *options)
    assert (result.status, text_tower.encoded_texts) == (2, [])
    assert message in result.err


def test_predict_matches_classify_without_encoding_text(
    handful, source_arguments, photos, text_tower
):
    expected = handful("classify", *source_arguments, photos)
    assert handful("fit", *source_arguments, "-o", "model").status == 0
    text_tower.encoded_texts.clear()
    result = handful("predict", "model", photos)
    assert result.get_column("label") == EXPECTED_LABELS
    assert result.rows == expected.rows
    assert not text_tower.encoded_texts


def test_export_matches_predict(handful, source_arguments, tmp_path):
    handful("fit", *source_arguments, "-o", "model")
    assert handful("export", "model", "-o", "model.onnx").status == 0
    session = open_session(tmp_path / "model.onnx")
    size = session.get_inputs()[0].shape[1]
    colors = np.array([*COLORS.values(), (120, 120, 40), (255, 255, 255)], np.uint8)
    pixels = np.full((len(colors), size, size, 3), colors[:, None, None])
    probabilities, novelty, unknown = session.run(None, {"pixels": pixels})
    estimator = FewShotClassifier.load("model")
    predictions = estimator.classify(list(pixels))
    np.testing.assert_allclose(probabilities, estimator.predict_proba(list(pixels)), atol=0.01)
    np.testing.assert_allclose(novelty, [row.novelty for row in predictions], atol=0.01)
    assert unknown.tolist() == [row.unknown for row in predictions]


def test_classify_writes_report(handful, source_arguments, photos, tmp_path):
    result = handful("classify", *source_arguments, photos, "--report", "report.html")
    assert result.get_column("label") == EXPECTED_LABELS
    assert "names" in (tmp_path / "report.html").read_text("utf-8")


def test_suggest_selects_requested_count(handful, source_arguments, photos):
    handful("fit", *source_arguments, "-o", "model")
    result = handful("suggest", photos, "--model", "model", "--count", 3)
    assert (result.status, len(result.rows)) == (0, 3)


def test_add_examples_matches_fresh_fit_without_encoding_text(
    handful, names_file, examples, photos, text_tower
):
    expected = handful("classify", examples, photos, "--names").rows
    handful("fit", names_file, "-o", "model")
    text_tower.encoded_texts.clear()
    assert handful("add", "model", examples).status == 0
    assert not text_tower.encoded_texts
    assert handful("predict", "model", photos).rows == expected != []


def test_add_accepts_empty_class_directory(handful, names_file, partial_examples, predict_labels):
    handful("fit", names_file, "-o", "model")
    assert handful("add", "model", partial_examples, "--names").status == 0
    assert predict_labels() == EXPECTED_LABELS


def test_add_creates_class_from_name(handful, examples, names_file, predict_labels):
    shutil.rmtree(examples / "green")
    handful("fit", examples, "-o", "model")
    names_file.write_text("green")
    assert handful("add", "model", names_file).status == 0
    assert predict_labels() == EXPECTED_LABELS


def test_examples_of_one_named_class_do_not_start_anomaly_detection(
    handful, names_file, predict_labels, tmp_path
):
    handful("fit", names_file, "-o", "model")
    save_image(create_color_image(COLORS["red"], 7), tmp_path / "new/red/0.png")
    assert handful("add", "model", "new").status == 0
    assert predict_labels() == EXPECTED_LABELS


@pytest.mark.parametrize(
    "names", [list(COLORS), {name: f"very {name}" for name in COLORS}], ids=["list", "dictionary"]
)
def test_estimator_fits_name_collection(names, photos):
    estimator = FewShotClassifier().fit(names=names)
    assert estimator.predict(sorted(photos.glob("*/*"))).tolist() == EXPECTED_LABELS


@pytest.mark.parametrize("parameter", ["X", "names"])
def test_estimator_fits_names_file(parameter, names_file, photos):
    estimator = FewShotClassifier().fit(**{parameter: names_file})
    assert estimator.predict(sorted(photos.glob("*/*"))).tolist() == EXPECTED_LABELS


def test_estimator_combines_examples_with_names(examples, photos):
    paths = sorted(examples.glob("red/*"))
    estimator = FewShotClassifier().fit(paths, ["red"] * 3, names=["green", "blue"])
    assert estimator.predict(sorted(photos.glob("*/*"))).tolist() == EXPECTED_LABELS


def test_estimator_fits_empty_class_directory(partial_examples, photos):
    estimator = FewShotClassifier().fit(partial_examples, names=True)
    assert estimator.predict(sorted(photos.glob("*/*"))).tolist() == EXPECTED_LABELS


def test_estimator_adds_names(photos):
    estimator = FewShotClassifier().fit(names=["red", "green"]).add(names=["blue"])
    assert estimator.predict(sorted(photos.glob("*/*"))).tolist() == EXPECTED_LABELS


def test_rename_preserves_description(handful, names_file, predict_labels, text_tower):
    names_file.write_text("A1: something red\ngreen\nblue")
    handful("fit", names_file, "-o", "model")
    text_tower.encoded_texts.clear()
    assert handful("rename", "model", "A1", "Z9").status == 0
    assert predict_labels() == [*EXPECTED_LABELS[:4], "Z9", "Z9"]
    assert not text_tower.encoded_texts


@pytest.mark.parametrize("name", ["green", "red"])
def test_remove_deletes_named_class(handful, source_arguments, name):
    handful("fit", *source_arguments, "-o", "model")
    estimator = FewShotClassifier.load("model").remove([name])
    assert estimator.classes_.tolist() == sorted(COLORS.keys() - {name})


def test_rename_and_remove_match_fresh_fit(handful, names_file, photos):
    names_file.write_text("rde\nA2: something green\nblue\nlorry")
    handful("fit", names_file, "-o", "model")
    assert handful("rename", "model", "rde", "red").status == 0
    assert handful("rename", "model", "A2", "leaf").status == 0
    assert handful("remove", "model", "--class", "lorry").status == 0
    names_file.write_text("red\nleaf: something green\nblue")
    expected = handful("classify", names_file, photos).rows
    assert handful("predict", "model", photos).rows == expected != []
    info = json.loads(handful("info", "model", "--json").out)
    assert (info["descriptions"]["leaf"], info["counts"]["leaf"]) == ("something green", 0)
    assert FewShotClassifier().fit(names_file).info() == info | {"former_names": {}}


def test_merged_class_retains_both_descriptions_after_add(
    handful, names_file, predict_labels, tmp_path
):
    handful("fit", names_file, "-o", "model")
    assert handful("rename", "model", "green", "red").status == 0
    expected = ["blue"] * 2 + ["red"] * 4
    assert predict_labels() == expected
    save_image(create_color_image(COLORS["blue"], 7), tmp_path / "new/blue/0.png")
    assert handful("add", "model", "new").status == 0
    assert predict_labels() == expected
    info = json.loads(handful("info", "model", "--json").out)
    assert info["descriptions"]["red"] == "red; green"


def test_named_class_remains_after_removing_its_examples(handful, examples, photos, predict_labels):
    handful("fit", examples, "-o", "model", "--names")
    assert handful("remove", "model", "--example", examples / "green").status == 0
    delete_images(examples / "green")
    fresh = FewShotClassifier().fit(examples, names=True)
    assert predict_labels() == fresh.predict(sorted(photos.glob("*/*"))).tolist()
    expected = handful("classify", examples, photos, "--names").out
    assert handful("predict", "model", photos).out == expected
