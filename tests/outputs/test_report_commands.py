"""The commands that a report displays, which apply the corrections and repeat the run."""

import html
import re
import shlex
from pathlib import Path

import pytest
from fake_text_encoder import patch_text_encoder
from helpers import TINY_ENCODER

from handful.serialization.storage import load_model

pytestmark = pytest.mark.usefixtures("tiny_encoder")


@pytest.fixture(autouse=True)
def working_directory(examples, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corrections.csv").write_text("path,label\nphotos/red/0.png,blue\n")


def read_commands(report="r.html"):
    """Return the arguments of each command. `&&` must separate them."""
    text = html.unescape(re.search(r"<code>(.*?)</code>", Path(report).read_text(), re.S)[1])
    return [shlex.split(command)[1:] for command in text.split(" &&\n")]


@pytest.mark.usefixtures("tiny_patch_network")
def test_commands_reproduce_a_classify_run_with_its_options(handful):
    fit_options = ["--encoder", TINY_ENCODER, "--good", "red", "--false-alarms", "0.2"]
    predict_options = ["--output", "it's.csv", "--report", "r.html", "--cost", "blue=3.0"]
    handful("classify", "examples", "photos/red", "photos/blue", *fit_options, *predict_options)
    assert read_commands() == [
        ["fit", "examples", "--output", "my-model", *fit_options],
        ["add", "my-model", "corrections.csv"],
        ["predict", "my-model", "photos/red", "photos/blue", *predict_options],
    ]


def test_commands_keep_the_names_option_and_apply_the_correction(handful, monkeypatch):
    patch_text_encoder(monkeypatch)
    handful("classify", "examples", "photos", "--names", "--report", "r.html")
    outcomes = [handful(*command) for command in read_commands()]
    assert [outcome.status for outcome in outcomes] == [0, 0, 0]
    assert load_model(Path("my-model")).descriptions is not None
    labels = {row["path"]: row["label"] for row in outcomes[-1].rows}
    assert labels[str(Path("photos/red/0.png"))] == "blue"


def test_commands_avoid_existing_model_directory(handful):
    handful("fit", "examples", "--output", "my-model")
    handful("classify", "examples", "photos", "--report", "r.html")
    assert [command[:2] for command in read_commands()[1:]] == [
        ["add", "my-model-2"],
        ["predict", "my-model-2"],
    ]


def test_commands_save_model_outside_example_directory(handful, monkeypatch):
    monkeypatch.chdir("examples")
    handful("classify", ".", "../photos", "--report", "../r.html")
    assert handful(*read_commands("../r.html")[0]).status == 0


def test_commands_after_predict_keep_its_model_and_options(handful):
    Path("photos").rename("-new photos")
    handful("fit", "examples", "--output", "a $model")
    handful("predict", "a $model", "./-new photos", "--report", "r.html", "--no-cache")
    assert read_commands() == [
        ["add", "a $model", "corrections.csv", "--no-cache"],
        ["predict", "a $model", "./-new photos", "--report", "r.html", "--no-cache"],
    ]


def test_unsavable_method_has_no_commands(handful):
    handful("classify", "examples", "photos", "--method", "pt-map", "--report", "r.html")
    assert "cannot be saved as a model" in Path("r.html").read_text()
