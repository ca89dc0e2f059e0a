"""The everyday commands import neither torch nor other slow modules in a new process."""

import pytest
from helpers import TINY_ENCODER, write_classes
from startup_helpers import SLOW_MODULES, run_without_importing

from handful.cli.main import COMMAND_SUMMARIES

pytestmark = pytest.mark.usefixtures("tiny_encoder")

ENCODER_OPTIONS = ("--encoder", TINY_ENCODER, "--device", "cpu")


@pytest.fixture
def model(handful, examples, tmp_path):
    assert handful("fit", examples, "-o", tmp_path / "model", *ENCODER_OPTIONS).status == 0
    return tmp_path / "model"


def test_help_lists_commands_without_importing_them():
    help_text = run_without_importing((*SLOW_MODULES, "handful.cli.commands."), "--help")
    first_words = {line.split()[0] for line in help_text.splitlines() if line.strip()}
    assert set(COMMAND_SUMMARIES) <= first_words


def test_train_help_imports_no_slow_module():
    assert "RECIPE" in run_without_importing(SLOW_MODULES, "train", "--help")


def test_list_recipes_imports_no_slow_module():
    assert "team-" in run_without_importing(SLOW_MODULES, "list", "recipes")


def test_classify_imports_no_slow_module(examples, photos):
    stdout = run_without_importing(SLOW_MODULES, "classify", examples, photos, *ENCODER_OPTIONS)
    assert len(stdout.splitlines()) == 7


def test_predict_imports_no_slow_module(model, photos):
    stdout = run_without_importing(SLOW_MODULES, "predict", model, photos, "--device", "cpu")
    assert len(stdout.splitlines()) == 7


def test_fit_imports_no_slow_module(examples, tmp_path):
    run_without_importing(SLOW_MODULES, "fit", examples, "-o", tmp_path / "model", *ENCODER_OPTIONS)
    assert (tmp_path / "model" / "model.json").exists()


def test_add_imports_no_slow_module(model, tmp_path):
    additions = write_classes(tmp_path / "additions", {"white": (255, 255, 255)})
    run_without_importing(SLOW_MODULES, "add", model, additions, "--device", "cpu")
    assert '"white"' in (model / "model.json").read_text()


def test_export_imports_no_slow_module(model, tmp_path):
    run_without_importing(SLOW_MODULES, "export", model, "-o", tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size > 10_000


def test_onnx_runtime_telemetry_is_disabled(examples, photos, tmp_path, monkeypatch):
    """Telemetry would write a device identifier and an event queue to the home directory."""
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_CACHE_HOME", "CI"):
        monkeypatch.delenv(name, raising=False)
    run_without_importing(SLOW_MODULES, "classify", examples, photos, *ENCODER_OPTIONS)
    assert list(home.iterdir()) == []
