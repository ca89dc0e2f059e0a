"""References to a data set's images: a file, a crop of a file, or a CIFAR binary record."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from handful.data.images.decode import Pixels, load_image, load_pixels
from handful.data.images.depth import DepthScale
from handful.data.images.preprocessing import Preprocessing
from handful.utils.errors import UnreadableImage

# Bytes per record: a coarse label, a fine label, and three 32 x 32 colour planes.
CIFAR_RECORD_BYTES = 2 + 3 * 32 * 32


@dataclass(frozen=True)
class CroppedImage:
    """A region of an image file. `box` is (left, top, width, height) in pixels."""

    path: str
    box: tuple[float, ...]

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True)
class CifarRecord:
    """The record at index `number` of a CIFAR-100 binary file."""

    path: str
    number: int

    def __fspath__(self) -> str:
        return self.path


type DatasetImage = str | CroppedImage | CifarRecord
type ClassFiles = dict[str, list[DatasetImage]]


def get_image_name(dataset_image: DatasetImage) -> str:
    """Return a name that is unique within the class and independent of the data directory."""
    name = Path(dataset_image).name
    return f"{name}:{dataset_image.number}" if isinstance(dataset_image, CifarRecord) else name


def load_dataset_image(
    dataset_image: DatasetImage, preprocessing: Preprocessing, scale: DepthScale
) -> Pixels:
    """Decode, crop and resize `dataset_image` to uint8 pixels [H, W, C]."""
    if isinstance(dataset_image, CifarRecord):
        record = np.fromfile(
            dataset_image.path,
            np.uint8,
            CIFAR_RECORD_BYTES,
            offset=dataset_image.number * CIFAR_RECORD_BYTES,
        )
        return load_pixels(record[2:].reshape(3, 32, 32).transpose(1, 2, 0), preprocessing)
    if isinstance(dataset_image, CroppedImage):
        image = load_image(dataset_image.path, scale)
        left, top, width, height = dataset_image.box
        # A few of CUB's boxes extend beyond the image bounds.
        right = min(left + width, image.width)
        bottom = min(top + height, image.height)
        if right - left < 1 or bottom - top < 1:
            raise UnreadableImage(f"{dataset_image.path}: its bounding box is outside the image")
        return load_pixels(image.crop((max(left, 0), max(top, 0), right, bottom)), preprocessing)
    return load_pixels(dataset_image, preprocessing, scale)
