import pytest

from handful.registry import BACKEND_FUNCTIONS, MethodChoice, parse_assignment
from handful.utils.errors import SettingError


@pytest.mark.parametrize("name", BACKEND_FUNCTIONS)
def test_backend_function_resolves_to_callable(name):
    if ".research." in BACKEND_FUNCTIONS[name].target:
        pytest.importorskip("torch")
    assert callable(BACKEND_FUNCTIONS[name].load())


@pytest.mark.parametrize(
    ("text", "expected"),
    [("seed=1", ("seed", 1)), ("a = false", ("a", False)), ("name=conv4", ("name", "conv4"))],
)
def test_parse_assignment_parses_toml_or_bare_string(text, expected):
    assert parse_assignment(text) == expected


def test_method_choice_suggests_closest_name():
    with pytest.raises(SettingError, match="Did you mean 'protonet'"):
        MethodChoice.from_string("protnet:temperature=1")
