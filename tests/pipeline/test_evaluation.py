"""Evaluating a saved model on labelled images."""

import json

import pytest

from handful.cli import display

EXPECTED_CONFUSIONS = [{"class": "green", "taken_for": "blue", "images": 1}]


@pytest.fixture
def evaluate_arguments(handful, tiny_encoder, examples, photos, tmp_path):
    """The command line that evaluates a model on `photos`, with one blue image labelled green."""
    handful("fit", examples, "-o", tmp_path / "model")
    (photos / "blue" / "0.png").rename(photos / "green" / "blue.png")
    return "evaluate", tmp_path / "model", "--data", photos


def test_json_has_per_class_accuracy_and_confusions(handful, evaluate_arguments):
    metrics = json.loads(handful(*evaluate_arguments, "--json").out)[0]["metrics"]
    assert metrics["per_class"] == [
        {"class": "blue", "images": 1, "accuracy": 1},
        {"class": "green", "images": 3, "accuracy": pytest.approx(2 / 3)},
        {"class": "red", "images": 2, "accuracy": 1},
    ]
    assert metrics["confusions"] == EXPECTED_CONFUSIONS


def test_csv_has_confusions_as_json(handful, evaluate_arguments):
    [row] = handful(*evaluate_arguments).rows
    assert json.loads(row["confusions"]) == EXPECTED_CONFUSIONS


def test_terminal_table_has_row_per_class(handful, evaluate_arguments, monkeypatch):
    monkeypatch.setattr(display, "is_terminal", lambda: True)
    assert "green 2 of 3 66.7 blue (1)" in " ".join(handful(*evaluate_arguments).out.split())
