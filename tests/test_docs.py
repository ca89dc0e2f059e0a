"""The manual's examples run, and its reference pages list every public name."""

import re
import shutil
from pathlib import Path
from unittest import mock

import pytest

import handful as handful_package
from handful.registry import BACKBONES, DATASETS, FIGURES, METHODS
from handful.utils.errors import SettingError

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
PAGES = {
    path.relative_to(DOCS_DIRECTORY).as_posix(): path.read_text(encoding="utf-8")
    for path in DOCS_DIRECTORY.rglob("*.md")
}


def find_examples(page_path):
    return re.findall(r"```python\n(.*?)```", PAGES[page_path], re.DOTALL)


def run_example(page_path, block_index):
    """Execute a page's Python block and return its global namespace."""
    namespace = {}
    exec(find_examples(page_path)[block_index], namespace)
    return namespace


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Discard the files and registry entries that an example creates."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(METHODS), mock.patch.dict(DATASETS):
        yield


@pytest.fixture
def seeded_torch():
    pytest.importorskip("torch").manual_seed(0)


def test_manual_has_no_untested_example():
    example_counts = {page: len(find_examples(page)) for page in PAGES if find_examples(page)}
    assert example_counts == {
        "guides/python.md": 3,
        "guides/export.md": 1,
        "guides/extending.md": 2,
        # The service and Ray tests run these.
        "guides/services.md": 3,
        "guides/ray.md": 1,
    }


@pytest.mark.usefixtures("tiny_encoder", "examples", "photos")
def test_estimator_example_predicts_expected_labels():
    labels = run_example("guides/python.md", 0)["labels"]
    assert labels.tolist() == ["blue", "blue", "green", "green", "red", "red"]


@pytest.mark.usefixtures("tiny_encoder", "photos")
def test_onnx_example_predicts_expected_label(examples):
    handful_package.FewShotClassifier().fit(examples).export("model.onnx")
    namespace = run_example("guides/export.md", 0)
    assert namespace["classes"][namespace["probabilities"].argmax()] == "red"


@pytest.mark.usefixtures("seeded_torch")
@pytest.mark.parametrize("block_index", [1, 2])
def test_training_example_finishes(block_index):
    assert run_example("guides/python.md", block_index)["history"].finished


@pytest.mark.usefixtures("seeded_torch")
def test_custom_method_example_trains_an_evaluable_run(data, handful):
    shutil.copytree(data, "classes")
    assert run_example("guides/extending.md", 0)["history"].best_score > 0.4
    rows = handful("evaluate", "runs/nearest", "--method=nearest,protonet", "--episodes=20").rows
    assert [row["method"] for row in rows] == ["nearest", "protonet"]


def test_register_rejects_duplicate_method_name():
    with pytest.raises(SettingError, match="protonet"):
        handful_package.register("method", "protonet", object)


@pytest.mark.usefixtures("seeded_torch")
def test_custom_dataset_example_trains_on_its_split(data):
    Path("flat").mkdir()
    for path in data.glob("*/*.png"):
        shutil.copy(path, f"flat/{path.parent.name}-{path.name}")
    namespace = run_example("guides/extending.md", 1)
    assert namespace["history"].best_score > 0.4
    assert namespace["run"].split["test"][0] == "class 10"


@pytest.mark.parametrize(
    ("page_name", "registry"),
    [("methods", METHODS), ("recipes", BACKBONES), ("datasets", DATASETS), ("figures", FIGURES)],
)
def test_reference_lists_every_registered_name(page_name, registry):
    page = PAGES[f"reference/{page_name}.md"]
    assert [name for name in registry if f"`{name}`" not in page] == []


def test_api_page_lists_every_public_name():
    documented_names = re.findall(r"^::: handful\.(\w+)$", PAGES["reference/api.md"], re.MULTILINE)
    assert sorted(documented_names) == sorted(handful_package.__all__)
