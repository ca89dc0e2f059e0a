"""Weight access and input normalization, shared by the graph builders of all architectures."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from handful.data.images.preprocessing import Preprocessing

if TYPE_CHECKING:  # The text tower uses `WeightStore`, and need not import `onnx`.
    from handful.onnx.recorder import Value

type Float32Array = NDArray[np.float32]
type WeightArrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class WeightStore:
    """The weights whose names start with `prefix`. Reading one removes it, to free its memory."""

    arrays: WeightArrays
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.arrays

    def get_submodule(self, name: str) -> "WeightStore":
        return WeightStore(self.arrays, f"{self.prefix}{name}.")

    def pop_array(self, name: str) -> Float32Array:
        return self.arrays.pop(self.prefix + name).astype(np.float32, copy=False)

    def pop_layer(self, name: str) -> tuple[Float32Array, Float32Array]:
        """Remove and return the weight and the bias of layer `name`."""
        return self.pop_array(f"{name}.weight"), self.pop_array(f"{name}.bias")

    def check_all_consumed(self) -> None:
        """Raise `KeyError` for an unused weight, except classifier weights and batch counters."""
        for name in self.arrays:
            if not (name.startswith(("head.", "classifier.")) or name.endswith("_tracked")):
                raise KeyError(name)


def normalize_tiles(pixels: "Value", preprocessing: Preprocessing) -> "Value":
    """Convert uint8 [1, tiles * size, size, channels] to float32 [tiles, channels, size, size]."""
    mean, std = np.array([preprocessing.mean, preprocessing.std], np.float32)[..., None, None]
    tiles = pixels.reshape(-1, *preprocessing.shape).transpose(0, 3, 1, 2)
    return tiles.to_float() * (1 / (255 * std)) - mean / std
