"""The demo data set: a sample of scikit-learn's handwritten digits."""

import io
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from handful.utils.errors import InputError
from handful.utils.storage import write_bytes

CLASS_NAMES = ("zero", "one", "two", "three", "four")
EXAMPLES_PER_CLASS = 5
IMAGES_PER_CLASS = 4


def write_demo(output_directory: Path) -> dict[str, str]:
    """Write `examples/` and `images/` in `output_directory`; return true labels by path."""
    digits = load_digits()
    true_labels = {}
    for digit, name in enumerate(CLASS_NAMES):
        scans = digits.images[digits.target == digit]
        indices = np.linspace(0, len(scans) - 1, EXAMPLES_PER_CLASS + IMAGES_PER_CLASS).astype(int)
        for index, scan in enumerate(scans[indices]):
            if index % 2 == 0:
                path = output_directory / "examples" / name / f"{index // 2 + 1}.png"
            else:
                path = (
                    output_directory
                    / "images"
                    / f"scan-{index // 2 * len(CLASS_NAMES) + digit + 1:02}.png"
                )
                true_labels[str(path)] = name
            image = Image.fromarray((255 - scan * 255 / 16).astype(np.uint8))
            _write_demo_image(path, image.resize((64, 64), Image.Resampling.BICUBIC))
    return true_labels


def _write_demo_image(path: Path, image: Image.Image) -> None:
    """Write `image` as a PNG. Raise InputError if `path` exists with different content."""
    content = io.BytesIO()
    image.save(content, "PNG")
    if path.exists() and path.read_bytes() != content.getvalue():
        raise InputError(f"{path} exists and is not a demo image. Choose another directory.")
    write_bytes(path, content.getvalue())
