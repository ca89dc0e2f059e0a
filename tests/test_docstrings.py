"""Every public name has a docstring example that passes, or is shown in the manual."""

import doctest
import re
from pathlib import Path

import pytest

import handful

# Exempt from the example requirement; the manual shows their usage instead.
NAMES_WITHOUT_EXAMPLES = {
    "FewShotClassifier",
    "HandfulError",
    "Preprocessing",
    "Run",
    "compare_runs",
    "load_image",
    "main",
    "register",
    "train",
    "train_recipe",
}
STUB_SOURCE = Path(handful.__file__).with_suffix(".pyi").read_text()
RESEARCH_NAMES = set(re.findall(r"from \.research\S* import \w+ as (\w+)", STUB_SOURCE))


@pytest.mark.parametrize("name", handful.__all__)
def test_docstring_example_exists_and_passes(name, tmp_path, monkeypatch):
    if name in RESEARCH_NAMES:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False)
    for test in doctest.DocTestFinder().find(getattr(handful, name), name):
        runner.run(test)
    if not runner.tries and name in NAMES_WITHOUT_EXAMPLES:
        pytest.skip(f"{name} is shown in the manual instead.")
    assert runner.tries > 0, f"The docstring of {name} has no example."
    assert runner.failures == 0


@pytest.mark.parametrize("name", sorted(NAMES_WITHOUT_EXAMPLES))
def test_name_without_example_appears_in_manual(name):
    pages = (Path(__file__).parents[1] / "docs").rglob("*.md")
    pattern = re.compile(rf"(handful\.|`|from handful import .*)\b{name}\b")
    assert any(pattern.search(page.read_text("utf-8")) for page in pages)
