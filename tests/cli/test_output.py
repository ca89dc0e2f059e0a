"""Failures of standard output and standard error, and the handling of unexpected exceptions."""

import os
import subprocess
import sys

import numpy as np
import pytest

from handful.cli import main

SCRIPT = """
from handful.cli import display, main

@main.app.command("write")
def write_rows():
    rows = [[f"photo {{index}}.jpg", "cat"] for index in range(200)]
    {statement}
    display.print_message("Done.")

{setup}
main.main([{argument!r}])
"""
PRINT_STATEMENTS = {
    "csv": "display.print_rows(['path', 'label'], rows)",
    "table": "display.print_table(['path', 'label'], rows)",
    "json": "display.print_json(rows)",
    "text": "print(rows, end='')",
}
# As on a disk that fills up, the write that reaches this limit is short, and later writes fail.
LIMIT_FILE_SIZE = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"


@pytest.fixture
def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def run_script(
    statement, *, stdout, stderr=subprocess.PIPE, setup="", unbuffered=False, argument="write"
):
    """Run the CLI in a subprocess, with a command `write` that executes `statement`."""
    script = SCRIPT.format(statement=statement, setup=setup, argument=argument)
    environment = os.environ | {"PYTHONUNBUFFERED": "1" if unbuffered else ""}
    command = [sys.executable, "-B", "-c", script]
    return subprocess.run(command, stdout=stdout, stderr=stderr, env=environment, text=True)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no RLIMIT_FSIZE")
@pytest.mark.parametrize(
    ("output_format", "argument", "unbuffered"),
    [
        *[(output_format, "write", True) for output_format in PRINT_STATEMENTS],
        ("text", "write", False),
        ("text", "--help", True),
    ],
)
def test_short_write_to_stdout_is_reported(tmp_path, output_format, argument, unbuffered):
    with (tmp_path / "stdout").open("w") as stdout:
        result = run_script(
            PRINT_STATEMENTS[output_format],
            stdout=stdout,
            setup=LIMIT_FILE_SIZE,
            unbuffered=unbuffered,
            argument=argument,
        )
    assert result.returncode == 1
    assert result.stderr.endswith("Error: Cannot write standard output: File too large.\n")
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("output_format", PRINT_STATEMENTS)
def test_command_completes_with_broken_stdout(broken_pipe, output_format):
    result = run_script(PRINT_STATEMENTS[output_format], stdout=broken_pipe)
    assert (result.returncode, result.stderr) == (0, "Done.\n")


def test_command_completes_with_broken_stderr(broken_pipe):
    statement = "display.print_message('First.'); print('result')"
    result = run_script(statement, stdout=subprocess.PIPE, stderr=broken_pipe)
    assert (result.returncode, result.stdout) == (0, "result\n")


def test_memory_error_is_reported_without_traceback(handful, monkeypatch):
    monkeypatch.setattr(main, "app", lambda *_, **__: np.ones(2**56))
    result = handful()
    assert result.status == 1
    assert result.err.startswith("Error: Ran out of memory.")


def test_unexpected_exception_propagates(handful, monkeypatch):
    monkeypatch.setattr(main, "app", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        handful()
