"""The `.npz` file that `embed` writes and `evaluate` reads."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handful.utils.errors import InputError
from handful.utils.storage import atomic_write


def write_embeddings(
    path: Path, features: NDArray[np.float32], labels: Sequence[str], paths: Sequence[str]
) -> None:
    """Write `features` [n, d], `labels` [n] and `paths` [n] atomically."""
    with atomic_write(path) as stream:
        np.savez(stream, features=features, labels=np.array(labels), paths=np.array(paths))


def read_embeddings(path: Path) -> tuple[NDArray[np.float32], NDArray[Any]]:
    """Return features [n, d] and labels [n], excluding rows with an empty label."""
    hint = "Expected a file from `handful embed`, with `features` [n, d] and `labels` [n]."
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated or is not an .npz file. {hint}")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            features, labels = arrays["features"].astype(np.float32), arrays["labels"]
    except (KeyError, ValueError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. {hint}") from error
    if features.ndim != 2 or not features.size or labels.shape != features.shape[:1]:
        raise InputError(
            f"{path} has features {list(features.shape)} and labels {list(labels.shape)}. {hint}"
        )
    if not np.isfinite(features).all():
        raise InputError(f"{path} has features that are NaN or infinite.")
    is_labelled = labels.astype(str) != ""
    if not is_labelled.any():
        raise InputError(
            f"{path} has no labels. Embed a directory with one subdirectory per class."
        )
    return features[is_labelled], labels[is_labelled]
