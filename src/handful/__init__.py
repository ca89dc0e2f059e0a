"""Classify images from a handful of examples, and compare few-shot methods fairly.

The public names are listed in `__init__.pyi`. Each is imported when first used, so `import handful`
costs nothing.
"""

import lazy_loader

from handful.utils.extras import EXTRAS, require_research

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    try:
        return _import_name(name)
    except ModuleNotFoundError as error:
        missing = error
    if (missing.name or "").partition(".")[0] in EXTRAS["research"]:
        require_research(f"handful.{name}")
    raise missing
