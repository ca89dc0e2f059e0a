"""`handful train`: reproducibility, overwriting, validation of settings, and logging."""

import json
import shutil
import sys

import pytest
from helpers import create_color_image, save_image
from research_helpers import are_weights_equal, load_best_weights
from tensorboardX.proto.event_pb2 import Event

from handful import Run

TWO_STEPS = {"train.steps": 2, "train.validate_every": 2, "validation.episodes": 2}


def read_tensorboard_scalars(path):
    """Return the scalars of an event file by tag and step."""
    content = path.read_bytes()
    scalars = {}
    while content:  # Each record is a length, its checksum, an event, and the event's checksum.
        size = int.from_bytes(content[:8], "little")
        event = Event.FromString(content[12 : 12 + size])
        content = content[16 + size :]
        scalars |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    return scalars


def test_team_weights_depend_on_every_component(train, tmp_path):
    overrides = {"mixing.start": 0, "train.steps": 2, "train.validate_every": 0}
    overrides["pretrain.steps"] = 1
    train(recipe="team-cifar-fs", changes=overrides)
    for key in ("mixing.enabled", "method.metric", "method.bisim", "pretrain.steps"):
        assert train(recipe="team-cifar-fs", output=key, changes=overrides | {key: 0}).status == 0
        assert not are_weights_equal(
            load_best_weights(tmp_path / "run"), load_best_weights(tmp_path / key)
        ), key


def test_seed_determines_weights_but_not_split(train, tmp_path):
    for output, seed in [("first", 0), ("repeated", 0), ("reseeded", 1)]:
        train(output=output, changes=TWO_STEPS | {"seed": seed})
    assert are_weights_equal(
        load_best_weights(tmp_path / "first"), load_best_weights(tmp_path / "repeated")
    )
    assert not are_weights_equal(
        load_best_weights(tmp_path / "first"), load_best_weights(tmp_path / "reseeded")
    )
    assert Run.open(tmp_path / "first").split == Run.open(tmp_path / "reseeded").split


def test_weights_are_independent_of_test_images(train, data, tmp_path):
    train()
    changed_data = shutil.copytree(data, tmp_path / "changed")
    for seed, name in enumerate(Run.open(tmp_path / "run").split["test"]):
        save_image(create_color_image((0, 0, 0), seed), changed_data / name / "0.png")
    train(output="other", data=changed_data)
    assert are_weights_equal(
        load_best_weights(tmp_path / "run"), load_best_weights(tmp_path / "other")
    )


def test_saved_weights_reproduce_best_validation_accuracy(train, handful, tmp_path):
    train(changes={"train.steps": 12, "train.validate_every": 1, "train.learning_rate": 0.1})
    records = Run.open(tmp_path / "run").read_records()
    accuracies = [record["validation"]["accuracy"] for record in records]
    options = ("--queries=3", "--episodes=20", "--split=val", "--json")
    [result] = json.loads(handful("evaluate", tmp_path / "run", *options).out)
    assert result["accuracy"] == pytest.approx(max(accuracies))


def test_divergence_reports_step_and_saves_usable_weights(train, handful, tmp_path):
    outcome = train(changes={"train.learning_rate": 1000})
    assert outcome.status == 1
    assert "diverged at step 1" in outcome.err
    assert all(tensor.abs().max() < 100 for tensor in load_best_weights(tmp_path / "run").values())
    assert handful("evaluate", tmp_path / "run", "--queries=3", "--episodes=2").status == 0


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [((), {"seed": 1}, "--overwrite"), (("--overwrite",), {"train.ways": 50}, "50 classes")],
    ids=["without overwrite", "invalid replacement"],
)
def test_rejected_training_preserves_existing_run(train, tmp_path, options, overrides, message):
    train(changes=TWO_STEPS)
    expected = load_best_weights(tmp_path / "run")
    outcome = train(*options, changes=overrides)
    assert outcome.status == 1
    assert message in outcome.err
    assert are_weights_equal(expected, load_best_weights(tmp_path / "run"))


def test_overwrite_replaces_only_run_files(train, tmp_path):
    train(changes=TWO_STEPS)
    run_directory = tmp_path / "run"
    (run_directory / "notes.txt").write_text("user notes")
    previous_weights = load_best_weights(run_directory)
    assert train("--overwrite", changes=TWO_STEPS | {"seed": 1}).status == 0
    assert not are_weights_equal(previous_weights, load_best_weights(run_directory))
    assert len(Run.open(run_directory).read_records()) == 1
    assert (run_directory / "notes.txt").read_text() == "user notes"


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ({"train.stpes": 5}, 2, "Did you mean 'train.steps'"),
        ({"trian.steps": 5}, 2, "Did you mean 'train'"),
        ({"method.temprature": 5}, 2, "Did you mean 'method.temperature'"),
        ({"method.name": "protnet"}, 2, "Did you mean 'protonet'"),
        ({"data.name": "omnigolt"}, 2, "Did you mean 'omniglot'"),
        ({"train.steps": "many"}, 2, "train.steps = 'many'"),
        ({"train.steps.x": 1}, 2, "not a section"),
        ({"method.temperature": 0}, 2, "temperature must be positive"),
        ({"data.size": 8}, 2, "data.size = 8 is too small"),
        ({"train.queries": 25}, 1, "needs 26 images"),
        ({"method.name": "relation"}, 2, "backbone.name must be conv4-maps"),
        ({"cotraining.enabled": True}, 2, "does not co-train"),
        ({"train.freeze": '["bakbone"]'}, 2, "Did you mean 'backbone'"),
        ({"train.ways": 6}, 1, "need 6 classes, but there are only 5"),
        ({"validation.ways": 6}, 1, "validation classes"),
        ({"data.name": "cifar-fs"}, 1, "no images of 100 of the classes"),
    ],
)
def test_invalid_setting_is_rejected_before_writing(train, tmp_path, overrides, status, message):
    outcome = train(changes=overrides)
    assert outcome.status == status
    assert message in outcome.err
    assert not (tmp_path / "run").exists()


def test_recipe_file_with_bom_and_crlf_resolves_relative_split(train, tmp_path):
    names = [f"class {index}" for index in range(15)]
    split = {"train": names[:3], "val": names[3:8], "test": names[8:]}
    (tmp_path / "split.json").write_text(json.dumps(split))
    text = '\ufeff[data]\r\nsplit = "split.json"\r\n[method]\r\nname = "protonet"\r\n'
    (tmp_path / "custom.toml").write_bytes(text.encode())
    assert train(recipe=tmp_path / "custom.toml", changes=TWO_STEPS).status == 0
    assert Run.open(tmp_path / "run").split == split


def test_recipe_file_with_invalid_toml_is_rejected(train, tmp_path):
    (tmp_path / "custom.toml").write_text("[data\n")
    assert "custom.toml is not valid TOML" in train(recipe=tmp_path / "custom.toml").err


def test_tensorboard_receives_losses_and_validation_scores(train, tmp_path):
    assert train("--tensorboard", changes=TWO_STEPS).status == 0
    [event_path] = (tmp_path / "run" / "tensorboard").iterdir()
    scalars = read_tensorboard_scalars(event_path)
    [record] = Run.open(tmp_path / "run").read_records()
    assert scalars["train/main_loss", 2] == pytest.approx(record["loss"]["main"])
    assert scalars["validation/accuracy", 2] == pytest.approx(record["validation"]["accuracy"])


@pytest.mark.parametrize(
    "arguments",
    [
        ("train", "protonet-folder", "-o", "run"),
        ("evaluate", "features.npz"),
        ("plot", "learning-curve", "-o", "figure.png"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_research_command_reports_missing_extra(handful, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "timm", None)
    outcome = handful(*arguments)
    assert outcome.status == 1
    assert "'research' extra" in outcome.err
