import json
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest

from handful.utils import extras

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", extras.EXTRAS)
def test_extra_modules_match_pyproject_requirements(extra):
    names = [re.split(r"[>=~\[]", line)[0] for line in PROJECT["optional-dependencies"][extra]]
    assert {name.replace("-", "_") for name in names} == set(map(str.lower, extras.EXTRAS[extra]))


def test_require_extra_reports_install_command_if_one_module_is_missing(monkeypatch):
    extras.require_research("Training")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match=r"^Training needs [^\n]* pip install [^\n]*research\]"):
        extras.require_research("Training")


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "{url}", "dir_info": {}}, '"{path}[research]"'),
        ({"url": "{url}", "dir_info": {"editable": True}}, '--editable "{path}[research]"'),
        ({"url": "{url}/gone.whl", "archive_info": {}}, '"handful[research]"'),
        ({"url": "https://example.org/h.whl"}, '"handful[research] @ https://example.org/h.whl"'),
        (
            {"url": "https://example.org/h", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            '"handful[research] @ git+https://example.org/h@abc"',
        ),
    ],
)
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_install_command_uses_original_source(tmp_path, monkeypatch, origin, expected, installer):
    (clone := tmp_path / "my clone").mkdir()
    record = json.dumps(origin | {"url": origin["url"].format(url=clone.as_uri())})
    files = {"direct_url.json": record, "INSTALLER": installer}
    monkeypatch.setattr(metadata, "distribution", lambda _: mock.Mock(read_text=files.get))
    command = extras.build_install_command("research")
    assert command.endswith(" " + expected.format(path=clone))
    assert (sys.executable in command, command.startswith("uv ")) == (True, installer == "uv")


IMPORT_WITHOUT_RESEARCH_SCRIPT = """
import importlib, pkgutil, sys
from handful.utils.extras import EXTRAS

class MissingModuleFinder:
    def find_spec(self, name, *_):
        if name in EXTRAS["research"]:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, MissingModuleFinder())
import handful.research.datasets.download, handful.research.recipes.listing
for module in pkgutil.walk_packages(handful.__path__, "handful."):
    if module.name.split(".")[1] not in ("research", "__main__"):
        importlib.import_module(module.name)
from handful import FewShotClassifier, HandfulError, load_image
for name in handful.__all__:
    try:
        getattr(handful, name)
    except HandfulError as error:
        print(error)
"""


def test_missing_research_extra_affects_only_research_names():
    process = subprocess.run(
        [sys.executable, "-c", IMPORT_WITHOUT_RESEARCH_SCRIPT], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "handful.ProtoNet needs handful's 'research' extra" in process.stdout
