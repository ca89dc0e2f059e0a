"""A model directory: `model.json`, and one file of arrays that is named after its content.

The arrays are written first, and the manifest then replaces the old one atomically, so the
directory always holds one complete model. The manifest embeds its predecessor, for `undo`.
"""

import hashlib
import json
import re
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from handful.core.state import InconsistentModelError, NamedArrays
from handful.encoders.directories import is_run_directory
from handful.encoders.encoder import is_run_name
from handful.heads.selection import require_savable
from handful.model import Model
from handful.serialization.manifest import FORMAT, VERSION
from handful.serialization.migrations import RawManifest, upgrade_model
from handful.serialization.model_state import deserialize_model, serialize_model
from handful.utils.errors import InputError
from handful.utils.storage import check_writable, read_manifest, write_bytes, write_manifest

MANIFEST = "model.json"
_ARRAYS_PATTERN = r"arrays-[0-9a-f]{16}\.safetensors"
# The manifest's key for its predecessor, and the subdirectory of the predecessor's arrays.
_PREVIOUS = "previous"
_DAMAGE_HINT = "Copy the model again, or fit it again."


def is_model(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def check_model_output(directory: Path, *, overwrite: bool) -> None:
    """Refuse to replace a model unless `overwrite` is set, and to replace anything else."""
    check_writable(directory / MANIFEST)
    if is_run_directory(directory):
        raise InputError(f"{directory} holds a run. Choose another directory for the model.")
    if (directory / MANIFEST).exists():
        if not overwrite:
            raise InputError(
                f"{directory} already holds a model. Pass `overwrite=True` to replace it."
            )
        read_manifest(directory / MANIFEST, FORMAT, VERSION)


def lock_model(directory: Path, *, create: bool = False) -> AbstractContextManager[Any]:
    """Return the directory's writer lock, which is reentrant within one thread.

    Args:
        create: Accept a directory that holds no model yet.
    """
    from filelock import FileLock  # Slow to import, and `predict` takes no lock.

    if not create:
        _require_model(directory)
    check_writable(directory / MANIFEST)
    return FileLock(directory.resolve() / ".lock", is_singleton=True)


def save_model(
    model: Model, directory: Path, *, overwrite: bool = False, amend: bool = False
) -> None:
    """Write `model` under the directory's lock, and keep the model that it replaces for `undo`.

    Args:
        amend: This write continues the last change, so `undo` goes back to before that one.
    """
    require_savable(model.method, model.traits)
    check_model_output(directory, overwrite=overwrite)
    fields, arrays = serialize_model(model, directory)
    content = safetensors.numpy.save(
        {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    )
    arrays_name = _get_arrays_name(content)
    manifest = {"format": FORMAT, "version": VERSION, **fields, "arrays": arrays_name}
    with lock_model(directory, create=True):
        check_model_output(directory, overwrite=overwrite)  # Another writer may have come first.
        current, previous = _read_history(directory) if is_model(directory) else (None, None)
        is_unchanged = current == json.loads(json.dumps(manifest))
        write_bytes(directory / arrays_name, content)
        _commit_manifest(directory, manifest, previous if amend or is_unchanged else current)


def restore_previous_model(directory: Path) -> None:
    """Swap the model with the one that its last change replaced."""
    with lock_model(directory):
        current, previous = _read_history(directory)
        if previous is None:
            raise InputError(
                f"{directory} has no earlier model to restore, so nothing was changed."
            )
        name = str(previous.get("arrays"))
        paths = [directory / _PREVIOUS / name, directory / name]
        path = next(filter(Path.is_file, paths), None)
        if path is None or _get_arrays_name(content := path.read_bytes()) != name:
            raise InputError(
                f"Cannot restore the previous model: {paths[0]} is missing or damaged. Restore "
                "that file from a copy."
            )
        write_bytes(directory / name, content)
        _commit_manifest(directory, previous, current)


def load_model(
    directory: Path,
    encoder_path: str | Path | None = None,
    device: str = "auto",
    use_cache: bool = True,
    *,
    require_encoder: bool = False,
) -> Model:
    """Read a saved model, and set its run-time options.

    Args:
        encoder_path: The new path of the model's encoder, if that is a directory that has moved.
        require_encoder: Reject a model that was fitted on a feature matrix.
    """
    model = replace(read_model(directory), device=device)
    if not model.encoder:
        if require_encoder:
            raise InputError(
                f"{directory} was fitted on a feature matrix, so it cannot take images. Load it in "
                "Python, and pass features."
            )
        return model
    encoder = replace(model.encoder, device=device, use_cache=use_cache)
    if encoder_path:
        encoder = encoder.with_path(encoder_path)
    if Path(encoder.name).is_absolute() and not Path(encoder.name).is_dir():
        raise InputError(
            f"Encoder directory {encoder.name} of model {directory} does not exist. Pass its new "
            "path as `encoder`."
        )
    if is_run_name(encoder.name):
        encoder = replace(encoder, run=Path(encoder.name))
    return model.with_encoder(encoder)


def read_model(directory: Path) -> Model:
    """Read a saved model without checking that its encoder exists."""
    _require_model(directory)
    try:
        return deserialize_model(*_read_files(directory), directory)
    except (msgspec.ValidationError, InconsistentModelError) as error:
        raise InputError(f"{directory / MANIFEST} is damaged: {error}. {_DAMAGE_HINT}") from error
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{directory / MANIFEST} is damaged: {error!r}. {_DAMAGE_HINT}") from error


def _require_model(directory: Path) -> None:
    if not is_model(directory):
        raise InputError(
            f"{directory} is not a model: it has no {MANIFEST}. Fit and save one first."
        )


def _read_history(directory: Path) -> tuple[RawManifest, RawManifest | None]:
    """Return the current manifest and its predecessor."""
    current = read_manifest(directory / MANIFEST, FORMAT, VERSION)
    previous = current.pop(_PREVIOUS, None)
    return current, previous if isinstance(previous, dict) else None


def _commit_manifest(directory: Path, manifest: RawManifest, previous: RawManifest | None) -> None:
    """Replace the manifest, move the predecessor's arrays aside, and delete all others."""
    write_manifest(
        directory / MANIFEST, FORMAT, manifest["version"], {**manifest, _PREVIOUS: previous}
    )
    previous_name = previous.get("arrays") if previous else None
    previous_directory = directory / _PREVIOUS
    for path in [*previous_directory.glob("arrays-*"), *directory.glob("arrays-*")]:
        if not re.fullmatch(_ARRAYS_PATTERN, path.name) or path == directory / manifest["arrays"]:
            continue
        with suppress(OSError):  # On Windows, a reader may have it open.
            if path.name == previous_name:
                previous_directory.mkdir(exist_ok=True)
                path.replace(previous_directory / path.name)
            else:
                path.unlink()


def _read_files(directory: Path) -> tuple[RawManifest, NamedArrays]:
    """Read and upgrade both files. If the model is replaced in between, read the new one."""
    missing_name = None
    while True:
        stored = read_manifest(directory / MANIFEST, FORMAT, VERSION)
        name = stored["arrays"]
        if name == missing_name or not re.fullmatch(_ARRAYS_PATTERN, name):
            raise InputError(
                f"The model {directory} lacks its file {name}. Copy the whole directory."
            )
        try:
            content = (directory / name).read_bytes()
        except FileNotFoundError:
            missing_name = name
            continue
        if _get_arrays_name(content) != name:
            raise InputError(f"{directory / name} is damaged. {_DAMAGE_HINT}")
        return upgrade_model(stored, safetensors.numpy.load(content))


def _get_arrays_name(content: bytes) -> str:
    return f"arrays-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
