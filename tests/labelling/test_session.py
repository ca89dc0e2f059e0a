"""Labelling sessions: persistence, concurrent changes, selection and export."""

import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from fake_text_encoder import patch_text_encoder
from helpers import COLORS, TINY_ENCODER, read_rows, write_classes
from labelling_helpers import count_saved_examples, label_images, wait_until

from handful.core.examples import compute_example_digest
from handful.data.examples import LabelledFiles, read_examples
from handful.encoders import presets
from handful.encoders.encoder import Encoder
from handful.encoders.features import ImageFeatures
from handful.encoders.lazy_features import LazyFeatures
from handful.labelling import cards, model_repository
from handful.labelling.annotations import (
    NEGATIVE_ANNOTATION,
    UNLABELLED,
    Annotation,
    AnnotationChange,
    ChangeSet,
    ClassChange,
    ConflictError,
)
from handful.labelling.pool import ImagePool
from handful.labelling.result_export import export_results, get_default_table_path
from handful.labelling.session import LabellingSession
from handful.labelling.store import STORE_FILE_NAME
from handful.serialization.storage import load_model
from handful.utils.errors import InputError


def test_pending_label_survives_restart_and_file_move(open_session, pool_directory, tmp_path):
    label_images(open_session(), [pool_directory / "red" / "0.png"])
    (pool_directory / "red" / "0.png").rename(pool_directory / "moved.png")
    session = open_session()
    label_images(session, [pool_directory / "blue" / "0.png"])
    session.save_model()
    assert str(pool_directory / "moved.png") in load_model(tmp_path / "model").examples.paths


def test_session_merges_concurrent_add(session, pool_directory, tmp_path, handful):
    label_images(session, [pool_directory / "red" / "5.png"])
    table = tmp_path / "more.csv"
    table.write_text("path,label\npool/green/0.png,lime\npool/green/7.png,lime\n")
    assert handful("add", tmp_path / "model", table).status == 0
    session.save_model()
    assert count_saved_examples(tmp_path / "model") == {"red": 4, "blue": 3, "green": 2, "lime": 2}
    assert session.state.classes == ["blue", "green", "red", "lime"]


def test_session_drops_class_removed_by_another_command(session, open_session, tmp_path, handful):
    session.close()
    rows = "".join(f"pool/green/{number}.png,lime\n" for number in range(3))
    (tmp_path / "more.csv").write_text("path,label\n" + rows)
    handful("add", tmp_path / "model", tmp_path / "more.csv")
    assert open_session().state.classes == ["blue", "red", "lime"]


def test_second_session_on_same_model_is_rejected(session, tmp_path):
    with pytest.raises(InputError, match="Another `handful label`"):
        LabellingSession(tmp_path / "model", session.pool.encoder, [])


def test_save_rejects_model_replaced_with_other_encoder(session, examples, tmp_path, handful):
    other_encoder = f"{TINY_ENCODER}@96"
    handful("fit", examples, "-o", tmp_path / "model", "--overwrite", "--encoder", other_encoder)
    with pytest.raises(InputError, match="encodes images differently"):
        session.save_model()


def test_stale_change_rejects_whole_change_set(session, pool_directory):
    labelled_key, unlabelled_key = (
        compute_example_digest(pool_directory / "red" / name) for name in ("0.png", "9.png")
    )
    blue = Annotation("class", "blue")
    with pytest.raises(ConflictError, match=r"0\.png was changed"):
        session.apply_changes(
            ChangeSet(
                [
                    AnnotationChange(unlabelled_key, UNLABELLED, blue),
                    AnnotationChange(labelled_key, UNLABELLED, blue),
                ]
            )
        )
    assert session.state.get_annotation(unlabelled_key) == UNLABELLED


def test_apply_changes_is_idempotent(session, pool_directory):
    key = compute_example_digest(pool_directory / "red" / "9.png")
    changes = ChangeSet([AnnotationChange(key, UNLABELLED, Annotation("class", "blue"))])
    assert [len(session.apply_changes(changes).annotations) for _ in range(2)] == [1, 0]


def test_change_to_renamed_class_is_rejected(session, pool_directory):
    key = compute_example_digest(pool_directory / "red" / "9.png")
    session.rename_class("blue", "navy")
    with pytest.raises(ConflictError, match="renamed or removed"):
        session.apply_changes(
            ChangeSet([AnnotationChange(key, UNLABELLED, Annotation("class", "blue"))])
        )


def test_saved_merge_can_be_undone_without_image_files(open_session, examples, tmp_path, handful):
    handful("fit", examples, "-o", tmp_path / "model")
    for path in examples.glob("*/*.png"):
        path.unlink()
    session = open_session()
    undo = session.rename_class("blue", "RED ", merge=True)
    session.save_model()
    assert count_saved_examples(tmp_path / "model") == {"red": 6, "green": 3}
    session.apply_changes(undo)
    session.save_model()
    assert count_saved_examples(tmp_path / "model") == dict.fromkeys(COLORS, 3)
    assert session.state.classes == ["blue", "green", "red"]


def test_undo_removes_example_from_saved_model(session, pool_directory, tmp_path):
    undo = label_images(session, [pool_directory / "red" / "9.png"], "pink")
    session.save_model()
    session.apply_changes(undo)
    session.save_model()
    assert count_saved_examples(tmp_path / "model") == dict.fromkeys(COLORS, 3)
    assert "pink" not in session.state.classes


@pytest.mark.parametrize("name", [" ", "Unknown", "nan", "x" * 201])
def test_invalid_class_name_is_rejected(session, pool_directory, name):
    with pytest.raises(InputError, match="name"):
        label_images(session, [pool_directory / "red" / "9.png"], name)


def test_repeated_import_preserves_corrections(open_session, examples):
    label_images(
        open_session(examples=read_examples(examples)), [examples / "red" / "0.png"], "blue"
    )
    assert open_session(examples=read_examples(examples)).state.count_examples()["blue"] == 4


def test_full_disk_rejects_change_without_data_loss(session, pool_directory, open_session):
    session.store._database.execute("PRAGMA max_page_count = 1")
    with pytest.raises(InputError, match="disk is full"):
        label_images(session, pool_directory.glob("*/*.png"), "x" * 200)
    assert (
        session.state.count_examples()
        == open_session().state.count_examples()
        == dict.fromkeys(COLORS, 3)
    )


def test_session_opens_release_0_5_store(open_session, tmp_path):
    (tmp_path / "model").mkdir()
    with closing(sqlite3.connect(tmp_path / "model" / STORE_FILE_NAME)) as database:
        database.executescript((Path(__file__).parent / "store-v1.sql").read_text())
    session = open_session()
    assert [annotation.kind for annotation in session.get_annotations().values()] == [
        "negative",
        "skipped",
        "class",
    ]
    assert session.state.classes == ["blue", "red", "wren"]
    assert session.get_spot_check() is None  # Its sample is not in this pool.


def test_removed_zero_shot_class_is_not_reimported(open_session, tmp_path, monkeypatch):
    patch_text_encoder(monkeypatch)
    zero_shot_classes = LabelledFiles([], [], descriptions=dict.fromkeys([*COLORS, "white"], ""))
    session = open_session(examples=zero_shot_classes)
    batch = cards.select_next_cards(session, 6)
    assert [card.suggested_labels[0] for card in batch] == [
        Path(card.path).parent.name for card in batch
    ]
    session.apply_changes(ChangeSet(classes=[ClassChange("white", None)]))
    session.save_model()
    label_images(session := open_session(examples=zero_shot_classes), [Path(batch[0].path)])
    export_results(session, tmp_path / "out.csv", None)
    model = load_model(tmp_path / "model")
    assert (len(model.examples), model.classes.tolist()) == (1, sorted(COLORS))
    assert session.state.classes == list(COLORS)


@pytest.mark.usefixtures("tiny_patch_network")
def test_one_class_model_accepts_new_classes(open_session, pool_directory, tmp_path, handful):
    write_classes(tmp_path / "good", {"red": COLORS["red"]})
    handful("fit", tmp_path / "good", "-o", tmp_path / "model")
    assert (
        len(handful("suggest", pool_directory, "--model", tmp_path / "model", "--count", 4).rows)
        == 4
    )
    label_images(session := open_session(), pool_directory.glob("blue/[01].png"))
    export_results(session, tmp_path / "out.csv", None)
    assert count_saved_examples(tmp_path / "model") == {"red": 3, "blue": 2}


def test_default_table_path_skips_edited_table(session, tmp_path):
    export_results(session, table := get_default_table_path(session), None)
    assert get_default_table_path(session) == table == tmp_path / "model-labels.csv"
    table.write_text(table.read_text() + "edited")
    assert get_default_table_path(session) == tmp_path / "model-labels-2.csv"


def test_export_labels_images_near_negatives_as_unknown(open_session, pool_directory, tmp_path):
    session = open_session()
    label_images(
        session, [*pool_directory.glob("red/[01].png"), *pool_directory.glob("blue/[01].png")]
    )
    label_images(session, pool_directory.glob("green/[01].png"), NEGATIVE_ANNOTATION)
    export_results(session, tmp_path / "out.csv", tmp_path / "sorted")
    rows = read_rows((tmp_path / "out.csv").read_text())
    assert [row["unknown"] for row in rows if "green" in row["path"]] == ["true"] * 12


@pytest.fixture
def blocked_cascade(open_session, pool_directory, monkeypatch):
    """A session with a two-stage encoder, and the event on which the second stage blocks."""
    stages = (
        presets.EncoderStage((TINY_ENCODER,), {"first": 1}),
        presets.EncoderStage((), {"first": 1, "second": 1}),
    )
    single_stage_encoder = Encoder.from_name("default")
    second_stage_enabled = threading.Event()

    class TwoStageSource:
        def __init__(self, _, paths):
            self._source = LazyFeatures(single_stage_encoder, paths)
            self.errors = {}

        def fetch_views(self, views, rows):
            if "second" in views:
                second_stage_enabled.wait()
            features, rows = self._source.fetch_views(single_stage_encoder.weights, rows)
            vectors = features.concatenate_views(single_stage_encoder.weights)
            [content_ids] = features.content_ids.values()
            return ImageFeatures(
                dict.fromkeys(views, vectors), dict.fromkeys(views, content_ids)
            ), rows

    class TwoStageEncoder(Encoder):
        pass

    TwoStageEncoder.stages = stages
    monkeypatch.setattr(sys.modules[ImagePool.__module__], LazyFeatures.__name__, TwoStageSource)
    monkeypatch.setattr(
        Encoder, "from_name", lambda name: TwoStageEncoder(single_stage_encoder.name)
    )
    monkeypatch.setattr(model_repository, "save_model", lambda *_, **__: None)
    session = open_session()
    label_images(session, pool_directory.glob("*/[0-8].png"))
    yield session, second_stage_enabled
    second_stage_enabled.set()


def test_selection_does_not_wait_for_second_stage(blocked_cascade):
    session, _ = blocked_cascade
    wait_until(lambda: session.predictions)
    batch = cards.select_next_cards(session, 6)
    assert [card.suggested_labels[0] for card in batch] == [
        Path(card.path).parent.name for card in batch
    ]
    assert not session.pool.has_all_stages.any()


def test_provisional_model_uses_negatives(blocked_cascade, pool_directory):
    session, _ = blocked_cascade
    label_images(session, pool_directory.glob("green/[0-8].png"), NEGATIVE_ANNOTATION)
    model, labelled = session.updater.update_model(session.pool)
    predictions = session.predictor.predict(model, labelled)
    keys = [compute_example_digest(path) for path in pool_directory.glob("green/1?.png")]
    assert [predictions.outcomes[predictions.index_by_key[key]] for key in keys] == [None, None]
    assert not session.pool.has_all_stages.any()


def test_save_model_waits_for_second_stage(blocked_cascade):
    session, second_stage_enabled = blocked_cascade
    threading.Timer(0.2, second_stage_enabled.set).start()
    model, _ = session.save_model()
    assert (len(model.examples), len(model.predictor.stages)) == (27, 2)


def test_store_does_not_use_sqlite_locks(session, pool_directory, open_session):
    with closing(sqlite3.connect(session.store.path)) as database:
        database.execute("BEGIN EXCLUSIVE")
        label_images(session, [pool_directory / "red" / "9.png"])
    assert open_session().state.count_examples()["red"] == 4


def test_export_of_second_pool_writes_separate_table(session, open_session, photos, tmp_path):
    export_results(session, get_default_table_path(session), None)
    second_session = open_session(directory=photos)
    export_results(second_session, get_default_table_path(second_session), None)
    tables = [tmp_path / "model-labels.csv", tmp_path / "model-labels-2.csv"]
    assert [len(read_rows(table.read_text())) for table in tables] == [36, 6]
    assert get_default_table_path(open_session()) == tables[0]


def test_export_backs_up_edited_table(session, tmp_path):
    export_results(session, table := tmp_path / "out.csv", None)
    table.write_bytes(edited := table.read_bytes().replace(b",red,", b",pink,", 1))
    export_results(session, table, None)
    assert (tmp_path / "out.edited.csv").read_bytes() == edited


def test_annotated_cards_are_filtered_by_file_name(session):
    matches, match_count = cards.list_annotated_cards(session, cards.CardQuery(search=" 1.PNG"), 30)
    assert ([Path(card.path).name for card in matches], match_count) == (["1.png"] * 3, 3)


def test_atypical_order_starts_with_mislabelled_image(session, pool_directory):
    label_images(session, [mislabelled_path := pool_directory / "red" / "9.png"], "blue")
    label_images(session, [pool_directory / "green" / "9.png"])
    matches, _ = cards.list_annotated_cards(session, cards.CardQuery(order="atypical"), 30)
    assert matches[0].path == str(mislabelled_path)
