"""The format of `labelling.sqlite`, pinned by SQL dumps."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from handful.labelling import store_format
from handful.labelling.annotation_state import AnnotationState
from handful.labelling.annotations import (
    NEGATIVE_ANNOTATION,
    SKIPPED,
    UNLABELLED,
    Annotation,
    ClassRename,
)
from handful.labelling.spot_check import SampledPrediction, SpotCheck
from handful.labelling.store import STORE_FILE_NAME, AnnotationEntry, AnnotationStore
from handful.utils.errors import InputError

METADATA_KEYS = [
    value for value in vars(store_format).values() if isinstance(value, store_format.MetadataKey)
]


def execute_script(model_directory, script):
    with closing(sqlite3.connect(model_directory / STORE_FILE_NAME)) as database:
        database.executescript(script)


def read_table(store, table):
    with closing(sqlite3.connect(store.path)) as database:
        rows = database.execute(f"SELECT key, value FROM {table}")
        return {key: json.loads(value) for key, value in rows}


@pytest.fixture
def version_1_store(tmp_path):
    for name in ("store-v1.sql", "store-v1-additions.sql"):
        execute_script(tmp_path, (Path(__file__).parent / name).read_text())
    with closing(AnnotationStore(tmp_path)) as store:
        yield store


@pytest.fixture
def empty_store(tmp_path):
    with closing(AnnotationStore(tmp_path / "empty")) as store:
        yield store


def test_read_entries_decodes_every_annotation_kind(version_1_store):
    assert set(version_1_store.read_entries().values()) >= {
        AnnotationEntry(Annotation("class", "red"), "../pool/red/0.png", 2, is_pending=False),
        AnnotationEntry(NEGATIVE_ANNOTATION, "../pool/red/1.png", 3, is_pending=True),
        AnnotationEntry(UNLABELLED, "../pool/blue/0.png", 5, is_pending=False),
        AnnotationEntry(SKIPPED, "../pool/blue/1.png", 6, is_pending=True),
    }


def test_entries_are_written_in_version_1_format(version_1_store, empty_store):
    empty_store.write_transaction(version_1_store.read_entries(), {})
    assert read_table(empty_store, "marks") == read_table(version_1_store, "marks")


def test_metadata_is_written_in_version_1_format(version_1_store, empty_store):
    keys = set(METADATA_KEYS) - {store_format.LEGACY_SPOT_CHECK_KEY}
    empty_store.write_transaction({}, {key: version_1_store.read_metadata(key) for key in keys})
    expected = read_table(version_1_store, "notes")
    del expected["spot_check"], expected["table"]  # Only release 0.5 and earlier wrote these.
    assert read_table(empty_store, "notes") == expected


def test_spot_check_converts_to_and_from_stored_form(version_1_store):
    [stored] = version_1_store.read_metadata(store_format.SPOT_CHECKS_KEY)
    sample = [SampledPrediction("a", "ok", unknown=True, verdict="reject")]
    expected = SpotCheck(sample, 3, 9, {"ok": ["b"]}, ["0123456789ab"])
    assert SpotCheck.from_stored(stored) == expected
    assert expected.to_stored() == stored


def test_release_0_5_spot_check_is_decoded(version_1_store):
    check = SpotCheck.from_stored(version_1_store.read_metadata(store_format.LEGACY_SPOT_CHECK_KEY))
    assert [prediction.label for prediction in check.sample] == ["blue", "blue", "blue", "red"]
    assert (check.labelled_count, check.unlabelled_count, check.pool_signatures) == (2, 4, None)


def test_pending_renames_are_decoded(version_1_store):
    assert AnnotationState(version_1_store).renames == [ClassRename("robin", "wren", is_merge=True)]


def test_non_utf8_path_round_trips(empty_store):
    entries = {"key": AnnotationEntry(NEGATIVE_ANNOTATION, "caf\udce9.png", 1)}
    empty_store.write_transaction(entries, {})
    assert empty_store.read_entries() == entries


def test_open_rejects_newer_format_version(tmp_path):
    execute_script(tmp_path, "PRAGMA user_version = 2")
    with pytest.raises(InputError, match="Upgrade handful"):
        AnnotationStore(tmp_path)


def test_open_reports_corrupt_file(tmp_path):
    (tmp_path / STORE_FILE_NAME).write_text("corrupt" * 100)
    with pytest.raises(InputError, match=f"{STORE_FILE_NAME} is corrupt"):
        AnnotationStore(tmp_path)
