"""What a session saves in its model: negatives, renames, a single class and the estimate."""

import re
import sqlite3
from contextlib import closing

import pytest
from fake_text_encoder import patch_text_encoder
from helpers import COLORS, read_rows, save_image
from labelling_helpers import count_saved_examples, create_part, label_images, wait_until

from handful.core.examples import compute_example_digest
from handful.data.examples import LabelledFiles, read_examples
from handful.encoders.encoder import Encoder
from handful.labelling.annotations import NEGATIVE_ANNOTATION, UNLABELLED, ConflictError
from handful.labelling.result_export import export_results
from handful.pipeline.fitting import fit_model
from handful.serialization.storage import load_model, save_model
from handful.server.messages import describe_stopping_status
from handful.utils.errors import InputError, SettingError


@pytest.fixture
def model_directory(tmp_path):
    return tmp_path / "model"


def test_negative_is_saved_and_can_be_undone(session, pool_directory, model_directory):
    undo = label_images(session, [pool_directory / "red" / "0.png"], NEGATIVE_ANNOTATION)
    session.save_model()
    assert load_model(model_directory).negatives.paths == [str(pool_directory / "red" / "0.png")]
    assert count_saved_examples(model_directory)["red"] == 2
    session.apply_changes(undo)
    session.save_model()
    assert load_model(model_directory).negatives is None


def test_negatives_in_release_0_5_store_are_saved_in_model(
    session, open_session, photos, model_directory
):
    session.close()
    entry = '{"mark": {"kind": "none", "label": ""}, "path": "../photos/red/0.png", "turn": 9}'
    with closing(sqlite3.connect(session.store.path)) as database, database:
        key = compute_example_digest(photos / "red" / "0.png")
        database.execute("INSERT INTO marks VALUES (?, ?)", [key, entry])
    open_session().save_model()
    assert load_model(model_directory).negatives.digests == [key]


def test_negatives_from_add_become_annotations(
    session, pool_directory, handful, model_directory, tmp_path
):
    (tmp_path / "more.csv").write_text("path,label\npool/green/7.png,unknown\n")
    assert handful("add", model_directory, tmp_path / "more.csv").status == 0
    session.save_model()
    assert (
        session.state.get_annotation(compute_example_digest(pool_directory / "green" / "7.png"))
        == NEGATIVE_ANNOTATION
    )


def test_negatives_among_the_examples_are_imported(open_session, examples, model_directory):
    (examples / "green").rename(examples / "_unknown")
    open_session(examples=read_examples(examples)).save_model()
    assert len(load_model(model_directory).negatives) == 3


def test_rename_records_alias_for_add(session, examples, handful, model_directory):
    session.rename_class("red", "crimson")
    session.save_model()
    handful("add", model_directory, examples)
    assert count_saved_examples(model_directory) == {"crimson": 6, "green": 6, "blue": 6}


def test_undo_of_rename_removes_alias(session, model_directory):
    undo = session.rename_class("red", "crimson")
    session.save_model()
    session.apply_changes(undo)
    session.save_model()
    assert load_model(model_directory).class_aliases == {}


def test_rename_to_existing_class_requires_merge(session):
    with pytest.raises(ConflictError, match="Class 'blue' already exists"):
        session.rename_class("red", "Blue")


def test_rename_preserves_description_across_restart(open_session, model_directory, monkeypatch):
    patch_text_encoder(monkeypatch)
    session = open_session(examples=LabelledFiles([], [], descriptions=dict.fromkeys(COLORS, "")))
    monkeypatch.setattr(
        "handful.pipeline.editing.convert_to_words", lambda name: "not the description"
    )
    session.rename_class("red", "a1")
    open_session().save_model()
    descriptions = load_model(model_directory).descriptions
    assert dict(zip(descriptions.classes, descriptions.texts, strict=True))["a1"] == "red"


@pytest.mark.usefixtures("tiny_patch_network")
def test_swapping_class_names_updates_good_class(open_session, examples, model_directory):
    session = open_session(examples=read_examples(examples), good_class="red")
    session.save_model()
    for old, new in [("red", "spare"), ("blue", "red"), ("spare", "blue")]:
        session.rename_class(old, new)
    session.save_model()
    assert load_model(model_directory).good_class == "blue"


@pytest.mark.usefixtures("tiny_patch_network")
def test_merge_to_single_class_is_saved_and_can_be_undone(session, model_directory):
    session.rename_class("blue", "red", merge=True)
    undo = session.rename_class("green", "red", merge=True)
    session.save_model()
    assert count_saved_examples(model_directory) == {"red": 9}
    session.apply_changes(undo)
    session.save_model()
    assert load_model(model_directory).good_class is None


@pytest.mark.usefixtures("tiny_patch_network")
def test_undo_of_merge_restores_good_class(open_session, examples, model_directory):
    session = open_session(examples=read_examples(examples), good_class="red")
    undo = session.rename_class("red", "blue", merge=True)
    session.save_model()
    assert load_model(model_directory).good_class == "blue"
    session.apply_changes(undo)
    session.save_model()
    assert load_model(model_directory).good_class == "red"


@pytest.mark.parametrize("descriptions", [None, {2: "red", 10: "blue"}])
@pytest.mark.parametrize(("label", "expected"), [("2", [2, 10]), ("lime", ["10", "2", "lime"])])
def test_integer_labels_become_text_only_with_a_new_class(
    open_session,
    examples,
    pool_directory,
    model_directory,
    monkeypatch,
    descriptions,
    label,
    expected,
):
    patch_text_encoder(monkeypatch)
    paths = [*examples.glob("red/*"), *examples.glob("blue/*")]
    encoder = Encoder.from_name("default")
    model = fit_model(encoder, None, paths, [2] * 3 + [10] * 3, descriptions=descriptions)
    save_model(model, model_directory)
    label_images(session := open_session(), [pool_directory / "green" / "0.png"], label)
    session.save_model()
    saved_model = load_model(model_directory)
    assert (saved_model.classes.tolist(), len(saved_model.examples)) == (expected, 7)


def test_first_label_does_not_start_anomaly_detection(open_session, pool_directory):
    label_images(session := open_session(), [pool_directory / "red" / "0.png"])
    assert session.save_model() is None


def test_export_rejects_good_class_without_examples(open_session, pool_directory, tmp_path):
    label_images(session := open_session(good_class="green"), pool_directory.glob("red/[01].png"))
    with pytest.raises(InputError, match="good class 'green' has no image"):
        export_results(session, tmp_path / "out.csv", None)


def test_session_rejects_unknown_good_class(open_session, examples):
    with pytest.raises(SettingError, match="green"):
        open_session(examples=read_examples(examples), good_class="gren")


def test_export_rejects_session_without_labels(open_session, tmp_path):
    with pytest.raises(InputError, match="No image has a class"):
        export_results(open_session(), tmp_path / "out.csv", None)


@pytest.mark.usefixtures("tiny_patch_network")
def test_single_class_export_writes_verdicts(open_session, tmp_path):
    paths = [save_image(create_part(seed), tmp_path / "parts" / f"{seed}.png") for seed in range(8)]
    save_image(create_part(20, (20, 40, 220)), tmp_path / "parts" / "stained.png")
    label_images(session := open_session(directory=tmp_path / "parts"), paths, "ok")
    export_results(session, tmp_path / "out.csv", None)
    rows = read_rows((tmp_path / "out.csv").read_text())
    assert [row["verdict"] for row in rows] == [*["pass"] * 8, "reject"]


def test_info_reports_session_accuracy_estimate(
    session, pool_directory, handful, model_directory, tmp_path
):
    label_images(session, pool_directory.glob("*/[3-7].png"))
    label_images(session, pool_directory.glob("red/[34].png"), "blue")
    export_results(session, tmp_path / "out.csv", None)
    signature = session.get_labelled_set().signature
    wait_until(lambda: session.predictions and session.predictions.labelled.signature == signature)
    message = describe_stopping_status(session.assess_progress(session.predictions))
    accuracy, low, high = re.findall(r"\d+%", f"{message.headline} {message.advice}")[:3]
    outcome = handful("info", model_directory)
    assert f"about {accuracy} right (95% interval {low} to {high})" in outcome.err


def test_undo_restores_the_model_from_before_the_session(
    session, open_session, pool_directory, handful, model_directory
):
    session = open_session()
    for path in (paths := [pool_directory / "red" / "8.png", pool_directory / "red" / "9.png"]):
        label_images(session, [path])
        session.save_model()
    assert handful("undo", model_directory).status == 0
    session.save_model()
    assert count_saved_examples(model_directory) == dict.fromkeys(COLORS, 3)
    assert session.state.get_annotation(compute_example_digest(paths[0])) == UNLABELLED


def test_predicted_negatives_do_not_lower_accuracy_estimate(open_session, pool_directory):
    session = open_session()
    label_images(session, [*pool_directory.glob("red/?.png"), *pool_directory.glob("blue/?.png")])
    label_images(session, pool_directory.glob("green/[0-2].png"), NEGATIVE_ANNOTATION)
    predictions = session.predictor.predict(*session.save_model())
    assert predictions.batch.unknown.sum() == 12
    estimate = predictions.accuracy_estimate
    assert estimate.correct_count / estimate.image_count > 0.9
