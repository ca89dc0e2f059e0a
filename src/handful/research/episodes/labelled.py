"""A labelled data set: decoded images or features."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from handful.data.images.preprocessing import Preprocessing
from handful.research.episodes.episode import LabelledBatch
from handful.utils.errors import InputError
from handful.utils.hardware import limit_thread_pools
from handful.utils.progress import track_progress

# Larger image arrays are memory-mapped and never copied.
MAX_BYTES_IN_MEMORY = 10**9
# Approximate tensor elements per batch: small enough for a CPU cache, or enough to saturate a GPU.
_VALUES_PER_CPU_BATCH = 100_000
_VALUES_PER_GPU_BATCH = 5_000_000


def scale_pixels(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Convert uint8 `pixels` [..., H, W, C] to normalised float32 [..., C, H, W]."""
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    gain = (1 / (255 * std)).to(pixels.device, non_blocking=True)
    offset = (mean / std).to(pixels.device, non_blocking=True)
    return pixels.movedim(-1, -3).float() * gain - offset


@dataclass(frozen=True)
class LabelledSet:
    """An in-memory or memory-mapped data set of inputs and class ids.

    Attributes:
        x: Inputs [n, ...]; or, with `preprocessing`, uint8 pixels [n, H, W, C].
        y: Index into `classes` for each row [n].
        classes: Class names.
        storage_indices: Index into `x` for each row, if this is a view of a larger data set.

    Example:
        >>> data = LabelledSet.from_arrays(torch.rand(3, 64), ["wren", "crow", "wren"])
        >>> data.classes, data.y.tolist()
        (('crow', 'wren'), [1, 0, 1])
    """

    x: Tensor
    y: Tensor
    classes: tuple[str, ...]
    preprocessing: Preprocessing | None = None
    storage_indices: Tensor | None = None

    @classmethod
    def from_arrays(cls, inputs: ArrayLike, labels: ArrayLike) -> "LabelledSet":
        """Create a data set from features or preprocessed images [n, ...] and any `labels` [n]."""
        names, class_ids = np.unique(np.asarray(labels), return_inverse=True)
        x = torch.as_tensor(inputs, dtype=torch.float32)
        if class_ids.shape != x.shape[:1]:
            raise InputError(f"Got {len(x)} inputs, but labels of shape {list(class_ids.shape)}.")
        return cls(x.contiguous(), torch.from_numpy(class_ids), tuple(str(name) for name in names))

    @classmethod
    def from_dataset(cls, dataset: Iterable[Sequence[Any]]) -> "LabelledSet":
        """Read a torch data set of (tensor, label) pairs into memory."""
        loader = torch.utils.data.DataLoader(dataset, batch_size=None)  # type: ignore[arg-type, var-annotated]
        inputs, labels = zip(*((item[0], item[1]) for item in loader), strict=True)
        return cls.from_arrays(torch.stack(inputs), labels)

    def preload_to_device(self, device: torch.device) -> "LabelledSet":
        """Copy the inputs to a CUDA `device` if they need at most a quarter of its free memory."""
        if device.type != "cuda" or self.x.is_cuda:
            return self
        fits = 4 * self.x.nbytes <= torch.cuda.mem_get_info(device)[0]
        return replace(self, x=self.x.to(device)) if fits else self

    def gather_inputs(self, row_indices: Tensor, buffer: Tensor | None = None) -> Tensor:
        """Return network inputs for `row_indices` of any shape, stored in `buffer` if set."""
        flat_indices = (
            row_indices if self.storage_indices is None else self.storage_indices[row_indices]
        ).flatten()
        flat_indices = flat_indices.to(self.x.device, non_blocking=True)
        out = None if buffer is None else buffer[: flat_indices.numel()]
        x = torch.index_select(self.x, 0, flat_indices, out=out).view(
            *row_indices.shape, *self.x.shape[1:]
        )
        return scale_pixels(x, self.preprocessing) if self.preprocessing else x

    def iter_batches(self) -> Iterator[LabelledBatch]:
        """Yield all rows in order, in batches."""
        values_per_batch = _VALUES_PER_GPU_BATCH if self.x.is_cuda else _VALUES_PER_CPU_BATCH
        batch_size = max(64, values_per_batch // self.x[0].numel())
        for row_indices in torch.arange(len(self.y)).split(batch_size):
            yield LabelledBatch(self.gather_inputs(row_indices), self.y[row_indices])

    @torch.no_grad()
    @limit_thread_pools()
    def encode_inputs(self, network: nn.Module, device: torch.device) -> "LabelledSet":
        """Replace the inputs by the features of `network`, which must be in evaluation mode."""
        features = []
        with track_progress("Encoding images", len(self.y)) as progress_bar:
            for batch in self.iter_batches():
                features.append(network(batch.x.to(device)))
                progress_bar.advance(len(batch.y))
        return replace(self, x=torch.cat(features), preprocessing=None, storage_indices=None)

    def select_rows(self, rows: Tensor) -> "LabelledSet":
        """Return the subset `rows` (indices or a boolean mask). Class ids are unchanged."""
        if self.preprocessing and self.x.nbytes > MAX_BYTES_IN_MEMORY:
            indices = (
                torch.arange(len(self.y)) if self.storage_indices is None else self.storage_indices
            )
            return replace(self, y=self.y[rows], storage_indices=indices[rows])
        return replace(self, x=self.x[rows], y=self.y[rows])

    def append_classes(self, other: "LabelledSet") -> "LabelledSet":
        """Concatenate `other` to this data set, offsetting its class ids."""
        x = torch.cat([self.x, other.x])
        y = torch.cat([self.y, other.y + len(self.classes)])
        return replace(self, x=x, y=y, classes=self.classes + other.classes)

    def with_rotations(self) -> "LabelledSet":
        """Add the 90, 180 and 270 degree rotations of each class as new classes (square images)."""
        rotations = range(4)
        return replace(
            self,
            x=torch.cat([self.x.rot90(rotation, (1, 2)) for rotation in rotations]),
            y=torch.cat([self.y + rotation * len(self.classes) for rotation in rotations]),
            classes=tuple(
                f"{name}@{90 * rotation}" for rotation in rotations for name in self.classes
            ),
        )
