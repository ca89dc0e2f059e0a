"""Speeds up large imports, such as torch, by suspending garbage collection."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable garbage collection in the block, then exclude existing objects from later passes.

    Importing torch creates about a million long-lived objects, which every full collection would
    otherwise traverse.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
