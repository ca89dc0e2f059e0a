"""The lazy command group, and the translation of parameter names to options in messages."""

import logging
import pkgutil

import click
import pytest

from handful.cli import commands, display
from handful.cli.main import COMMAND_SUMMARIES, app

EXAMPLE_COMMAND = click.Command(
    "example",
    params=[
        click.Argument(["model"]),
        click.Option(["-o", "--output"]),
        click.Option(["--copy-to"]),
        click.Option(["--overwrite"], is_flag=True),
        click.Option(["--json", "as_json"], is_flag=True),
    ],
)


@pytest.mark.parametrize(("name", "summary"), COMMAND_SUMMARIES.items(), ids=COMMAND_SUMMARIES)
def test_command_help_starts_with_its_summary(name, summary):
    command = app.get_command(click.Context(app), name)
    assert command.name == name
    assert command.help.startswith(summary)


def test_every_command_module_has_a_summary():
    module_names = {module.name for module in pkgutil.iter_modules(commands.__path__)}
    assert module_names == set(COMMAND_SUMMARIES)


@pytest.mark.parametrize(("name", "expected"), [("clasify", "classify"), ("expotr", "export")])
def test_misspelt_command_gets_suggestion(handful, name, expected):
    result = handful(name)
    assert result.status == 2
    assert f"'{expected}'" in result.err.partition("Did you mean")[2]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `output`.", "Pass --output."),
        ("Pass `copy_to`.", "Pass --copy-to."),
        ("Pass `json`.", "Pass --json."),
        ("Pass `overwrite=True`.", "Pass --overwrite."),
        ("Pass `output=out/a=b.csv`.", "Pass --output out/a=b.csv."),
        ("Pass `output` or `copy_to=sorted`.", "Pass --output or --copy-to sorted."),
    ],
)
def test_translate_parameters_replaces_names_with_options(message, expected):
    assert display.translate_parameters(message, EXAMPLE_COMMAND) == expected


@pytest.mark.parametrize(
    "message",
    ["Pass `shots=5`.", "Check `model`.", "Pass `o`.", "Run `handful output`.", "No output=1."],
)
def test_translate_parameters_ignores_text_that_names_no_long_option(message):
    assert display.translate_parameters(message, EXAMPLE_COMMAND) == message


def test_translate_parameters_without_command_returns_message():
    assert display.translate_parameters("Pass `output`.", None) == "Pass `output`."


def test_error_message_names_option_of_invoked_command(handful, examples, tmp_path):
    (tmp_path / "model.json").touch()
    assert "Pass --overwrite to replace it." in handful("fit", examples, "-o", tmp_path).err


def test_log_message_names_option_of_invoked_command(handful, monkeypatch):
    def log_warning(**_):
        logging.getLogger("handful.example").warning("Pass `device=cpu`.")

    monkeypatch.setattr(app.get_command(click.Context(app), "demo"), "callback", log_warning)
    assert handful("demo").err == "Warning: Pass --device cpu.\n"
