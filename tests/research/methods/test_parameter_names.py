"""Option names are recipe keys and `state_dict` keys are checkpoint keys: neither may change.

tests/fixtures/parameter-names.json records those of commit 880e822. Running this file as a script
prints the same record for the importable version of handful; copy a new method's entry from it.
"""

import inspect
import json
from pathlib import Path

import pytest

from handful import Conv4, Maml, Mlp, Preprocessing, ResNet12
from handful.registry import BACKBONES, METHODS

FIXTURE_PATH = Path(__file__).parents[2] / "fixtures" / "parameter-names.json"
# Options that add or remove parameters or buffers. The defaults are always recorded too.
OPTION_VARIANTS = {
    "baseline-plus-plus": {"centre": True},
    "deepbdc": {"channels": 2},
    "matching": {"fce": True},
    "metagan": {"generator": "splice"},
    "simpleshot": {"base_mean": True},
    "team": {"bank": True},
}


def build_module(name, module_class, options):
    """Construct `module_class` with a small value for each positional parameter."""
    arguments = {
        "backbone": ResNet12(1, width=2) if name == "tadam" else Mlp(4, width=4, depth=1),
        "inner": Maml(Conv4(1, width=4), (4,)),
        "shape": (4, 5, 5) if name in ("deepbdc", "relation") else (4,),
        "input_shape": (1, 28, 28),
        "preprocessing": Preprocessing(32, mean=(0.5,), std=(0.5,)),
        "restoring": True,
    }
    parameters = inspect.signature(module_class).parameters.values()
    positional = [
        arguments.get(parameter.name, 3)
        for parameter in parameters
        if parameter.kind is not parameter.KEYWORD_ONLY
    ]
    return module_class(*positional, **options)


def collect_names(name, module_class):
    """Return the constructor's parameter names and the `state_dict` keys of each variant."""
    options = {"model": "test_resnet"} if name == "timm" else {}
    names = {
        "constructor": list(inspect.signature(module_class).parameters),
        "state_dict": list(build_module(name, module_class, options).state_dict()),
    }
    if name in OPTION_VARIANTS:
        variant = build_module(name, module_class, OPTION_VARIANTS[name])
        names["variant_state_dict"] = list(variant.state_dict())
    return names


BUILT_IN_ENTRIES = {
    name: entry for name, entry in {**METHODS, **BACKBONES}.items() if isinstance(entry.target, str)
}


@pytest.fixture(scope="module")
def recorded_names():
    return json.loads(FIXTURE_PATH.read_text())


def test_fixture_covers_every_method_and_backbone(recorded_names):
    assert recorded_names.keys() == BUILT_IN_ENTRIES.keys()


@pytest.mark.parametrize("name", BUILT_IN_ENTRIES)
def test_option_names_and_state_dict_keys_are_unchanged(name, recorded_names):
    assert collect_names(name, BUILT_IN_ENTRIES[name].load()) == recorded_names[name]


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: {json.dumps(collect_names(name, entry.load()))}"
        for name, entry in BUILT_IN_ENTRIES.items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
