"""The commands that apply a report's corrections and repeat the run that wrote the report."""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import click
from click.core import ParameterSource

from handful.model import Model
from handful.outputs.shell_commands import chain_commands, format_command

CORRECTIONS_FILE = "corrections.csv"


def build_follow_up_commands(model: Model) -> str | None:
    """Return the shell commands for the running `classify` or `predict`, with its options.

    Return None if `model` cannot be saved, so that `add` cannot apply corrections to it.
    """
    if not model.traits.is_savable:
        return None
    context, commands = click.get_current_context(), []
    if "examples" in context.params:
        examples = context.params["examples"]
        model_directory = _choose_model_directory(examples)
        fit_options = _format_options(context, "fit", excluded={"output"})
        commands.append(format_command("fit", examples, "--output", model_directory, *fit_options))
        saved_options = {"encoder", "names", "all_rows", "false_alarms"}
    else:
        model_directory, saved_options = context.params["model"], set()
    add_options = _format_options(context, "add", excluded=saved_options)
    predict_options = _format_options(context, "predict", excluded=saved_options)
    # `predict` takes its images as strings, since they may be URLs.
    images = [
        Path(name) if str(name).startswith("-") else name for name in context.params["images"]
    ]
    commands.append(format_command("add", model_directory, CORRECTIONS_FILE, *add_options))
    commands.append(format_command("predict", model_directory, *images, *predict_options))
    return chain_commands(commands)


def _choose_model_directory(examples: Path) -> Path:
    """Return a path that does not exist and is outside `examples`, as `fit --output` requires."""
    is_inside_examples = Path.cwd().is_relative_to(examples.resolve())
    parent = examples.resolve().parent if is_inside_examples else Path()
    names = itertools.chain(["my-model"], (f"my-model-{number}" for number in itertools.count(2)))
    return next(parent / name for name in names if not os.path.lexists(parent / name))


def _format_options(
    context: click.Context, command_name: str, excluded: Collection[str]
) -> Iterator[object]:
    """Yield the options that were passed in `context` and that `command_name` also accepts."""
    group = context.find_root().command
    assert isinstance(group, click.Group)
    target = group.get_command(context, command_name)
    assert target
    for option in target.params:
        name = option.name or ""
        if not isinstance(option, click.Option) or name in excluded:
            continue
        if context.get_parameter_source(name) in (None, ParameterSource.DEFAULT):
            continue
        flag, value = option.opts[0], context.params[name]
        if option.is_flag:
            yield flag
        elif isinstance(value, Mapping):
            for key, item in value.items():
                yield from (flag, f"{key}={item}")
        else:
            for item in value if option.multiple else [value]:
                yield from (flag, item)
