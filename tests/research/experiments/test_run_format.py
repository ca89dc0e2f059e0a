"""The keys that a run stores and that `evaluate --json` prints: format version 1."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors
from research_helpers import get_small_overrides

from handful import Run, train_recipe
from handful.utils.errors import InputError

FIXTURES = Path(__file__).parents[2] / "fixtures"
RESULT_KEYS = (
    "method ways shots queries episodes imbalance seed unlabelled draw accuracy ci95 transductive "
    "seconds metrics"
)
TABLE_KEYS = (
    "name backbone pretrained trained_on tested_on runs seeds per_seed seed_sd settings notes"
)


@pytest.fixture(scope="module")
def run_directory(data, tmp_path_factory):
    """A finished run with a pretraining phase and one validation."""
    directory = tmp_path_factory.mktemp("format") / "run"
    overrides = {"train.steps": 2, "train.validate_every": 2, "pretrain.steps": 1}
    settings = get_small_overrides("protonet-folder", overrides)
    train_recipe("protonet-folder", data, directory, settings, device="cpu")
    return directory


@pytest.fixture
def legacy_run(tmp_path):
    """A writable copy of a run that release 0.1.0 saved."""
    return shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")


def join_keys(mapping):
    return " ".join(mapping)


def test_run_directory_has_version_1_file_names(run_directory):
    assert sorted(path.name for path in run_directory.iterdir()) == [
        "best.safetensors",
        "checkpoint.safetensors",
        "last.safetensors",
        "metrics.jsonl",
        "pretrained.safetensors",
        "recipe.json",
    ]


def test_manifest_has_version_1_keys(run_directory):
    manifest = json.loads((run_directory / "recipe.json").read_text())
    assert (manifest["format"], manifest["version"]) == ("handful-run", 1)
    assert join_keys(manifest) == (
        "format version recipe inputs depth_scale versions data changed digests split"
    )
    assert join_keys(manifest["inputs"]) == (
        "preprocessing classes base_classes features attributes attribute_names"
    )
    assert join_keys(manifest["inputs"]["preprocessing"]) == (
        "size mean std crop interpolation crop_mode tile_aspect"
    )
    assert join_keys(manifest["depth_scale"]) == "integers floats sensor_bits"
    assert join_keys(manifest["digests"]) == join_keys(manifest["split"]) == "train val test"


def test_metrics_log_has_version_1_keys(run_directory):
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    pretraining, training = map(json.loads, lines)
    assert join_keys(pretraining) == "phase step seconds learning_rate loss"
    assert join_keys(training) == "step seconds learning_rate loss validation"
    assert join_keys(training["validation"]) == "accuracy ci95"


def test_checkpoint_has_version_1_keys(run_directory):
    with safetensors.safe_open(run_directory / "checkpoint.safetensors", "pt") as checkpoint:
        metadata = checkpoint.metadata()
        tensor_names = checkpoint.keys()
    assert {name.partition(":")[0] for name in tensor_names} == {"weights", "best", "optimisers"}
    assert (metadata.keys(), metadata["phase"]) == ({"phase", "history"}, "train")
    assert join_keys(json.loads(metadata["history"])) == (
        "records steps seconds best_step best_score measure finished seed losses"
    )


@pytest.mark.parametrize("name", ["best", "last"])
def test_weights_file_records_its_step(run_directory, name):
    with safetensors.safe_open(run_directory / f"{name}.safetensors", "pt") as weights_file:
        assert weights_file.metadata() == {"step": "2"}


@pytest.mark.parametrize(
    ("shots", "expected_keys", "extra_metrics"),
    [("1", RESULT_KEYS, ""), ("1,2", f"{RESULT_KEYS} {TABLE_KEYS}", " difference_clear")],
    ids=["results", "table"],
)
def test_evaluate_json_has_documented_keys(
    handful, run_directory, shots, expected_keys, extra_metrics
):
    options = ("--method=own,ridge", "--queries=2", "--episodes=2", f"--shots={shots}", "--json")
    result = json.loads(handful("evaluate", run_directory, *options).out)[1]
    assert join_keys(result) == expected_keys
    assert join_keys(result["metrics"]) == f"versus difference difference_ci95{extra_metrics}"


@pytest.mark.parametrize("run", sorted(FIXTURES.glob("run-v*")), ids=lambda path: path.name)
def test_released_run_reproduces_recorded_predictions(handful, run, examples, photos):
    rows = handful("classify", examples, photos, "--encoder", run).rows
    expected = json.loads((run / "expected.json").read_text())
    assert [row["label"] for row in rows] == expected["labels"]
    confidences = [float(row["confidence"]) for row in rows]
    assert confidences == pytest.approx(expected["confidences"], 1e-3)


def test_open_rejects_newer_format_version(legacy_run):
    (legacy_run / "recipe.json").write_text('{"format": "handful-run", "version": 99}')
    with pytest.raises(InputError, match="Upgrade handful"):
        Run.open(legacy_run)


@pytest.mark.parametrize("inputs", [None, {}, {"preprocessing": None, "unknown_key": 1}])
def test_open_rejects_invalid_manifest(legacy_run, inputs):
    path = legacy_run / "recipe.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"inputs": inputs}))
    with pytest.raises(InputError, match="is damaged or from a later release"):
        Run.open(legacy_run)


def test_load_rejects_truncated_weights(legacy_run):
    (legacy_run / "best.safetensors").write_bytes(b"truncated")
    with pytest.raises(InputError, match="is damaged"):
        Run.open(legacy_run).load()
