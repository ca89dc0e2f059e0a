"""Optional dependencies: detection of an extra, and the command that installs it."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from handful.utils.errors import HandfulError

# The top-level modules of each extra in pyproject.toml.
EXTRAS = {
    "research": (
        "torch",
        "torchvision",
        "timm",
        "lightning_fabric",
        "matplotlib",
        "gymnasium",
        "onnxscript",
        "pydantic",
        "tensorboardX",
    ),
    "ray": ("ray", "pyarrow"),
}


class MissingExtra(HandfulError, ImportError):
    """An operation needs an extra that is not installed."""


def has_extra(extra: str) -> bool:
    """Return whether all modules of `extra` are installed, without importing them."""
    try:
        return all(find_spec(module) for module in EXTRAS[extra])
    except ImportError:
        return False


def require_extra(extra: str, feature: str) -> None:
    """Raise `MissingExtra` unless `extra` is installed. `feature` is a noun, such as "Training"."""
    if not has_extra(extra):
        raise MissingExtra(
            f"{feature} needs handful's '{extra}' extra. "
            f"Install it with: {build_install_command(extra)}"
        )


def require_research(feature: str) -> None:
    require_extra("research", feature)


def build_install_command(extra: str) -> str:
    """Return the command that installs `extra` in this environment, from handful's own source."""
    from importlib import metadata  # Imported late, for start-up time.

    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    try:
        distribution = metadata.distribution("handful")
    except metadata.PackageNotFoundError:  # Running from the src directory of a checkout.
        return f'{python} -m pip install "{Path(__file__).parents[3]}[{extra}]"'
    requirement = _build_requirement(
        json.loads(distribution.read_text("direct_url.json") or "{}"), extra
    )
    if (distribution.read_text("INSTALLER") or "").strip() == "uv":  # Its environments have no pip.
        return f"uv pip install --python {python} {requirement}"
    return f"{python} -m pip install {requirement}"


def _build_requirement(origin: dict[str, Any], extra: str) -> str:
    """Return the requirement for `extra`. `origin` is the parsed `direct_url.json` (PEP 610)."""
    from urllib.request import url2pathname  # Imported late, for start-up time.

    url = origin.get("url", "")
    if repository := origin.get("vcs_info"):
        url = url.replace("file:///", "file://localhost/")  # Older pip versions require a host.
        return f'"handful[{extra}] @ {repository["vcs"]}+{url}@{repository["commit_id"]}"'
    if url.startswith("http"):
        return f'"handful[{extra}] @ {url}"'
    if url and (path := Path(url2pathname(url.removeprefix("file:")))).exists():
        editable = "--editable " if origin.get("dir_info", {}).get("editable") else ""
        return f'{editable}"{path}[{extra}]"'
    # The source no longer exists. pip then keeps the installed copy, and reads the extra from it.
    return f'"handful[{extra}]"'
