"""Prints results to standard output, and messages to standard error."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from shutil import get_terminal_size
from typing import Any

import click

from handful.data.tabular.parsing import encode_csv_rows
from handful.utils.errors import format_indented_list
from handful.utils.progress import write_line

# Names come from users' files, and control characters in them must not reach the terminal.
_CONTROL_REPLACEMENTS = {code: "?" for code in (*range(32), *range(127, 160)) if code != ord("\n")}
# Options of a fit, which messages also name under commands that only use or refit a model.
_FIT_OPTIONS = ("attributes", "good", "method", "unlabelled")
_COLUMN_GAP = 3
_MIN_COLUMN_WIDTH = 16


def _replace_unprintable(text: str) -> str:
    return text.translate(_CONTROL_REPLACEMENTS).encode(errors="replace").decode()


def print_message(message: str) -> None:
    write_line(_replace_unprintable(message))


def translate_parameters(message: str, command: click.Command | None) -> str:
    """Replace the library's `name`, `name=True` and `name=value` with the command's options.

    Other backticked text is unchanged, unless it is among `_FIT_OPTIONS`.
    """
    flags = {name: f"--{name}" for name in _FIT_OPTIONS} | {
        flag.removeprefix("--").replace("-", "_"): flag
        for parameter in (command.params if command else ())
        for flag in parameter.opts
        if flag.startswith("--")
    }

    def translate(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in flags:
            return match[0]
        return flags[name] if value in (None, "True") else f"{flags[name]} {value}"

    return re.sub(r"`(\w+)(?:=([^`]+))?`", translate, message)


class MessageHandler(logging.Handler):
    command: click.Command | None = None

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print_message(prefix + translate_parameters(record.getMessage(), self.command))


def exit_on_read_errors(errors: Sequence[str]) -> None:
    if errors:
        print_message(
            f"Error: these inputs were skipped, and the rest is done:{format_indented_list(errors)}"
        )
        sys.exit(1)


def is_terminal() -> bool:
    return sys.stdout.isatty()


def print_bytes(content: bytes) -> None:
    click.echo(content, nl=False)


def print_json(value: Any) -> None:
    # JSON has no NaN or infinity, so they become null.
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from tabulate import tabulate  # Slow to import, and unused in a pipe.

    cells = [[_replace_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    available_width = get_terminal_size().columns - _COLUMN_GAP * (len(widths) - 1)
    limit = max(widths)
    # The widest columns are wrapped until the table fits.
    while (
        limit > _MIN_COLUMN_WIDTH and sum(min(width, limit) for width in widths) > available_width
    ):
        limit -= 1
    wrap = limit if limit < max(widths) else None
    print(tabulate(cells, header, disable_numparse=True, maxcolwidths=wrap))


def print_rows(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table on a terminal, and CSV in a pipe."""
    if is_terminal():
        print_table(header, rows)
    else:
        print_bytes(encode_csv_rows([header, *rows]))
