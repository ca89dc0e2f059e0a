"""Formatting of the commands that users copy into a shell."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable


def format_command(*arguments: object) -> str:
    """Return `handful ARGUMENTS`, quoted for this platform's shell."""
    words = ["handful", *map(_format_argument, arguments)]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def chain_commands(commands: Iterable[str]) -> str:
    """Join `commands` so that each runs only if the previous one succeeded."""
    return (" && " if sys.platform == "win32" else " &&\n").join(commands)


def _format_argument(argument: object) -> str:
    """Prefix a relative path that starts with a hyphen, which would be parsed as an option."""
    text = str(argument)
    is_option_like = isinstance(argument, os.PathLike) and text.startswith("-")
    return f"{os.curdir}{os.sep}{text}" if is_option_like else text
