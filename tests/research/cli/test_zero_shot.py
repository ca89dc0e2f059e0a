"""Zero-shot classification from attribute tables, and runs on the files of Xian et al."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from helpers import write_classes

from handful import FewShotClassifier, Run
from handful.research.adapters import attribute_mapping
from handful.research.datasets.xian import read_xian_features, read_xian_splits
from handful.utils.errors import InputError

# A colour's attributes are its red, green and blue values.
COLOURS = {f"{r}-{g}-{b}": (r, g, b) for r, g, b in itertools.product((50, 125, 200), repeat=3)}
UNSEEN_CLASSES = ["200-125-50", "50-200-125", "125-50-200"]
SMALL_NETWORK = [
    "method.attribute_hidden=64",
    "method.relation_hidden=64",
    "train.learning_rate=5e-3",
]


@pytest.fixture
def train_zero_shot(handful, tmp_path):
    """A function that trains a small zero-shot network, and returns the run directory."""

    def run_training(benchmark, data_directory, *assignments):
        options = [f"--set={assignment}" for assignment in (*SMALL_NETWORK, *assignments)]
        options += ["--data", data_directory, "-o", tmp_path / "run"]
        outcome = handful("train", f"relation-zero-shot-{benchmark}", *options)
        assert outcome.status == 0, outcome.err
        return tmp_path / "run"

    return run_training


@pytest.fixture
def attribute_table(tmp_path):
    rows = [f"{name},{r},{g},{b}\n" for name, (r, g, b) in COLOURS.items()]
    (tmp_path / "colours-attributes.csv").write_text("class,red,green,blue\n" + "".join(rows))
    return tmp_path / "colours-attributes.csv"


@pytest.fixture
def colour_directory(tmp_path, attribute_table):
    """Images of all colours, next to their attribute table."""
    return write_classes(tmp_path / "colours", COLOURS, count=4)


@pytest.fixture
def unseen_directory(tmp_path):
    return write_classes(tmp_path / "unseen", {name: COLOURS[name] for name in UNSEEN_CLASSES})


@pytest.fixture
def xian_directory(tmp_path):
    """Twelve classes of ten images in the authors' layout, whose indices start at 1."""
    generator = np.random.default_rng(0)
    attributes = generator.uniform(0, 100, (12, 2))
    labels = np.repeat(np.arange(12), 10)
    projection = generator.normal(size=(2, 20))
    features = attributes[labels] @ projection + generator.normal(size=(120, 20))
    indices = np.arange(1, 121)[:, None]
    is_held_out = np.arange(120) % 10 >= 8
    splits = {
        "allclasses_names": np.array([[f"grizzly+{index}"] for index in range(12)], object),
        "original_att": attributes.T,
        "trainval_loc": indices[(labels < 9) & ~is_held_out],
        "val_loc": indices[(labels >= 7) & (labels < 9)],
        "test_seen_loc": indices[(labels < 9) & is_held_out],
        "test_unseen_loc": indices[labels >= 9],
    }
    directory = tmp_path / "AWA2"
    directory.mkdir()
    scipy.io.savemat(directory / "att_splits.mat", splits)
    scipy.io.savemat(
        directory / "res101.mat", {"features": features.T, "labels": labels[:, None] + 1}
    )
    return directory


def test_attributes_predict_unseen_classes_in_cli_and_python(
    handful, tiny_encoder, tmp_path, attribute_table, unseen_directory, monkeypatch
):
    options = {"attribute_hidden": 64, "relation_hidden": 64}
    schedule = attribute_mapping.SCHEDULE.model_copy(update={"steps": 200, "learning_rate": 5e-3})
    monkeypatch.setattr(attribute_mapping, "DEFAULT_OPTIONS", options)
    monkeypatch.setattr(attribute_mapping, "SCHEDULE", schedule)
    seen_colours = {name: colour for name, colour in COLOURS.items() if name not in UNSEEN_CLASSES}
    examples = write_classes(tmp_path / "seen", seen_colours)
    rows = handful("classify", examples, unseen_directory, "--attributes", attribute_table).rows
    assert np.mean([row["label"] == Path(row["path"]).parent.name for row in rows]) > 0.5
    paths = sorted(examples.rglob("*.png"))
    labels = [path.parent.name for path in paths]
    classifier = FewShotClassifier().fit(paths, labels, attributes=attribute_table)
    assert classifier.classes_.tolist() == list(COLOURS)
    predictions = classifier.predict([row["path"] for row in rows])
    assert predictions.tolist() == [row["label"] for row in rows]


def test_attributes_require_row_for_every_class(handful, tiny_encoder, examples, attribute_table):
    outcome = handful("classify", examples, examples, "--attributes", attribute_table)
    assert "no row for: blue, green, red" in outcome.err


def test_attributes_reject_few_shot_method(handful, tiny_encoder, examples, attribute_table):
    options = ("--attributes", attribute_table, "--method=ridge")
    outcome = handful("classify", examples, examples, *options)
    assert outcome.status == 2
    assert "cannot use --attributes" in outcome.err


def test_attribute_table_is_rejected_as_output(handful, tiny_encoder, examples, attribute_table):
    options = ("--attributes", attribute_table, "-o", attribute_table)
    assert handful("classify", examples, examples, *options).status == 2


def test_image_run_reports_conventional_and_generalised_metrics(
    handful, train_zero_shot, tiny_encoder, colour_directory
):
    assignments = ("data.name=folder", "data.holdout=1", "train.steps=300")
    run = train_zero_shot("cub100", colour_directory, *assignments)
    [conventional] = json.loads(handful("evaluate", run, "--json").out)
    [generalised] = json.loads(handful("evaluate", run, "--json", "--generalised").out)
    top1, unseen, seen, harmonic = (conventional["metrics"][key] for key in ("T1", "u", "s", "H"))
    assert (conventional["accuracy"], conventional["ways"], generalised["ways"]) == (top1, 5, 22)
    assert top1 > 0.5
    assert harmonic == pytest.approx(2 * unseen * seen / (unseen + seen))
    assert generalised["accuracy"] == pytest.approx((5 * unseen + 17 * seen) / 22)


def test_image_run_as_encoder_requires_matching_attribute_table(
    handful, train_zero_shot, tiny_encoder, colour_directory, attribute_table, unseen_directory
):
    assignments = ("data.name=folder", "data.holdout=1", "train.steps=2")
    run = train_zero_shot("cub100", colour_directory, *assignments)
    arguments = ("classify", unseen_directory, unseen_directory, "--encoder", run)
    assert len(handful(*arguments, "--attributes", attribute_table).rows) == 9
    assert "--attributes" in handful(*arguments).err
    attribute_table.write_text(attribute_table.read_text().replace("red,green", "green,red"))
    assert "has column 'green' where" in handful(*arguments, "--attributes", attribute_table).err


def test_xian_subsets_are_disjoint_and_zero_based(xian_directory):
    splits = read_xian_splits(xian_directory / "att_splits.mat")
    assert sorted(np.concatenate(list(splits.rows.values()))) == list(range(120))
    features, labels = read_xian_features(xian_directory / "res101.mat", splits)
    assert features.shape == (120, 20)
    assert splits.table.classes[labels[splits.rows["test_unseen"][0]]] == "grizzly+9"


def test_read_xian_splits_rejects_truncated_file(xian_directory):
    (xian_directory / "att_splits.mat").write_bytes(b"truncated")
    with pytest.raises(InputError, match=r"Cannot read .*att_splits\.mat"):
        read_xian_splits(xian_directory / "att_splits.mat")


@pytest.mark.parametrize("benchmark", ["awa1", "awa2", "cub"])
def test_xian_run_learns_seen_and_unseen_classes(
    handful, train_zero_shot, xian_directory, benchmark
):
    run = train_zero_shot(benchmark, xian_directory, "train.steps=300", "method.standardise=true")
    assert [len(classes) for classes in Run.open(run).split.values()] == [7, 2, 3]
    [result] = json.loads(handful("evaluate", run, "--generalised", "--json").out)
    assert result["ways"] == 12
    assert min(result["metrics"]["T1"], result["metrics"]["s"]) > 0.6


def test_xian_run_rejects_trained_split(handful, train_zero_shot, xian_directory):
    run = train_zero_shot("awa2", xian_directory, "train.steps=2")
    assert "were trained on" in handful("evaluate", run, "--split=val").err


def test_xian_run_is_rejected_as_encoder(handful, train_zero_shot, xian_directory, examples):
    run = train_zero_shot("awa2", xian_directory, "train.steps=2")
    outcome = handful("classify", examples, examples, "--encoder", run, "--method=ridge")
    assert "cannot encode images" in outcome.err
