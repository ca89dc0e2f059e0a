"""The stored form of a predictor, and the on-disk structs that several predictors share.

A `Stored*` struct defines keys of `model.json`. Runtime types may be renamed freely; changing a
stored key requires a new format version.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from handful.data.images.preprocessing import Preprocessing
from handful.encoders.encoder import BackboneRecord

type NamedArrays = dict[str, NDArray[Any]]
# The bounds exclude NaN and infinity, which Python's JSON parser accepts.
type PositiveFloat = Annotated[float, Meta(gt=0, lt=1e300)]
type FiniteFloat = Annotated[float, Meta(gt=-1e300, lt=1e300)]


class InconsistentModelError(Exception):
    """A model's manifest does not describe its arrays."""


@dataclass(frozen=True)
class PredictorState:
    """A predictor's top-level keys of `model.json`, and its arrays in the safetensors file."""

    fields: dict[str, Any] = field(default_factory=dict)
    arrays: NamedArrays = field(default_factory=dict)

    def __or__(self, other: Self) -> Self:
        return type(self)(self.fields | other.fields, self.arrays | other.arrays)

    def nest(self, key: str, prefix: str) -> Self:
        """Return the state with its fields under `key`, and `prefix` before its array names."""
        return type(self)({key: self.fields}, add_prefix(prefix, self.arrays))

    def get_nested(self, key: str, prefix: str) -> Self:
        """Invert `nest`."""
        return type(self)(self.fields[key], select_prefix(prefix, self.arrays))

    def has_nested(self, key: str, prefix: str) -> bool:
        """Return whether a nested state is present, and raise if only half of it is."""
        has_fields = self.fields.get(key) is not None
        if has_fields != any(name.startswith(prefix) for name in self.arrays):
            raise InconsistentModelError(f"its entry '{key}' does not match its arrays")
        return has_fields

    def drop_nested(self, key: str, prefix: str) -> Self:
        return type(self)(
            {name: value for name, value in self.fields.items() if name != key},
            {name: array for name, array in self.arrays.items() if not name.startswith(prefix)},
        )


def encode_struct(struct: Struct) -> dict[str, Any]:
    """Convert a struct to JSON values under its stored keys, including numpy scalars."""
    return msgspec.to_builtins(struct, enc_hook=np.generic.item)


def add_prefix(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> NamedArrays:
    return {prefix + name: array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: NamedArrays) -> NamedArrays:
    """Return the arrays whose names start with `prefix`, without that prefix."""
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def convert_to_byte_array(content: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(content, np.uint8)


class StoredPreprocessing(Struct):
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    tile_aspect: float = 0.0


class StoredNetwork(Struct):
    """The digest of the weights that a model was fitted with, and their preprocessing."""

    weights_digest: str = msgspec.field(name="weights")
    preprocessing: StoredPreprocessing

    @classmethod
    def from_record(cls, record: BackboneRecord) -> Self:
        stored = msgspec.convert(record.preprocessing, StoredPreprocessing, from_attributes=True)
        return cls(record.weights, stored)

    def to_record(self) -> BackboneRecord:
        preprocessing = Preprocessing(**msgspec.structs.asdict(self.preprocessing))
        return BackboneRecord(self.weights_digest, preprocessing)
