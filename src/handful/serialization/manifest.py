"""The on-disk structs of the keys of `model.json` that do not belong to the predictor."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from handful.core.state import StoredNetwork

FORMAT = "handful-model"
VERSION = 5

type StoredRanges = tuple[tuple[float, float], ...]


class StoredDepthScale(Struct):
    integers: StoredRanges = ()
    floats: StoredRanges = ()
    sensor_bits: bool = False


class StoredEncoder(Struct):
    """The encoder that computed the examples' features.

    Attributes:
        relative_path: For an encoder that is a directory, its path relative to the model.
    """

    name: str
    precision: str
    depth_scale: StoredDepthScale
    networks: Annotated[tuple[StoredNetwork, ...], Meta(min_length=1)]
    relative_path: str | None = msgspec.field(default=None, name="beside")


class StoredReport(Struct):
    """The fields of `CrossValidationReport`, whose names are public and therefore fixed."""

    accuracy: float | None
    interval: tuple[float, float] | None
    confusion: list[tuple[Any, Any, int]]
    suspects: list[tuple[str, Any, Any, float]]
    untested: list[Any]
    near_copies: int = 0
    views: dict[str, float] = msgspec.field(default_factory=dict)
    mean_confidence: float | None = None


class StoredModel(Struct):
    """The model's own keys. `class_aliases` has the class index for each former class name."""

    classes: list[str | bool | int | float]
    method: str
    encoder: StoredEncoder | None
    report: StoredReport = msgspec.field(name="review")
    class_aliases: dict[str, Annotated[int, Meta(ge=0)]] = msgspec.field(default_factory=dict)
    feature_names: tuple[str, ...] = ()
