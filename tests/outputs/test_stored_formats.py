"""File names and keys that earlier releases wrote, and that must stay readable."""

import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from handful.data.examples import read_examples
from handful.outputs.results import ResultBatch, write_results
from handful.outputs.sorted_copies import sort_copies

CONTENT = b"image"
DIGEST = hashlib.sha256(CONTENT).hexdigest()
MANIFEST_PATH = Path("sorted/.handful-copies")
DIRECTORY_ENTRY = {"folder": "cat", "label": "cat", "made": True}
COPY_ENTRY = {"copy": "cat/1.jpg", "source": "../1.jpg", "sha256": DIGEST, "origin": "made"}


@pytest.fixture(autouse=True)
def source_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("1.jpg").write_bytes(CONTENT)


def write_sorted_directory(*entries):
    Path("sorted/cat").mkdir(parents=True)
    Path("sorted/cat/1.jpg").write_bytes(CONTENT)
    MANIFEST_PATH.write_text("".join(f"\n{json.dumps(entry)}" for entry in entries))


def test_manifest_is_written_with_version_1_keys():
    sort_copies([("1.jpg", "cat")], ["cat"], Path("sorted"))
    entries = [json.loads(line) for line in MANIFEST_PATH.read_text().split("\n")[1:]]
    assert entries == [{"version": 1}, DIRECTORY_ENTRY, COPY_ENTRY]


@pytest.mark.parametrize(
    ("origin", "expected_paths"),
    [("made", ["dog/1.jpg"]), ("found", ["cat/1.jpg", "dog/1.jpg"]), ("user", ["cat/1.jpg"])],
)
def test_manifest_origin_determines_whether_copy_is_moved(origin, expected_paths):
    write_sorted_directory({"version": 1}, DIRECTORY_ENTRY, COPY_ENTRY | {"origin": origin})
    sort_copies([("1.jpg", "dog")], ["cat", "dog"], Path("sorted"))
    paths = [path.relative_to("sorted").as_posix() for path in Path("sorted").glob("*/*.jpg")]
    assert sorted(paths) == expected_paths


def test_manifest_forget_entry_removes_earlier_copy_entry():
    write_sorted_directory(DIRECTORY_ENTRY, COPY_ENTRY, {"forget": "cat/1.jpg"})
    assert read_examples(Path("sorted"), 1).labels == ["cat"]


def test_json_result_file_has_stable_keys():
    prediction = {
        "path": "1.jpg",
        "label": "ok",
        "confidence": 0.75,
        "unknown": False,
        "novelty": 0.25,
        "candidates": ["ok"],
        "verdict": "pass",
    }
    write_results(Path("labels.json"), [ResultBatch([SimpleNamespace(**prediction)])], ["ok"], "ok")
    expected = prediction | {"model_outcome": "known", "good_class": "ok", "checked": False}
    assert json.loads(Path("labels.json").read_text()) == [expected]


def test_checksum_file_holds_sha256_of_result_file():
    write_results(Path("labels.csv"), [ResultBatch([])], ["ok"])
    expected = hashlib.sha256(Path("labels.csv").read_bytes()).hexdigest()
    assert Path(".labels.csv.handful").read_text() == expected
