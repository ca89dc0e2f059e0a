"""Checks of what a new Python process imports and changes."""

import os
import subprocess
import sys

COMMAND_SCRIPT = """
import sys
from handful.cli.main import main
try:
    main()
finally:
    imported = [name for name in sys.modules if name.startswith({forbidden_modules!r})]
    assert not imported, imported[:5]
"""
SLOW_MODULES = ("torch", "timm", "sklearn", "huggingface_hub")


def run_python(script, *arguments):
    """Run `script` in a subprocess, assert that it succeeds, and return its standard output."""
    # This process has set the variable, and the subprocess must not depend on that.
    environment = {
        name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"
    }
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", env=environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_without_importing(forbidden_modules, *arguments):
    """Run the CLI in a subprocess, asserting that no module name has a forbidden prefix."""
    return run_python(COMMAND_SCRIPT.format(forbidden_modules=forbidden_modules), *arguments)
