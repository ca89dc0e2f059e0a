"""Small synthetic images, and the result of a command."""

import csv
import io
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image

# timm's test architecture. The `tiny_encoder` fixture gives it random weights, whose 64 features
# separate colors.
TINY_ENCODER = "test_vit.r160_in1k"
COLORS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
# The input size of the `tiny_patch_network` fixture, in pixels.
TILE_SIZE = 112


def create_color_image(color, seed=0, size=(48, 32)):
    """Return an RGB image of `color` with uniform noise. `size` is (width, height)."""
    noise = np.random.default_rng(seed).integers(-40, 40, (size[1], size[0], 3))
    return Image.fromarray((np.array(color) + noise).clip(0, 255).astype(np.uint8))


def create_surface_image(seed, defect_center=None, size=(TILE_SIZE, TILE_SIZE)):
    """Return a textured surface for anomaly detection, with an optional blue square as a defect.

    `defect_center` is (x, y), as fractions of the width and the height.
    """
    image = create_color_image((190, 150, 90), seed, size)
    if defect_center:
        x = defect_center[0] * size[0]
        y = defect_center[1] * size[1]
        radius = min(size) / 8
        box = [round(edge) for edge in (x - radius, y - radius, x + radius, y + radius)]
        image.paste((20, 40, 220), box)
    return image


def create_good_images(count, **options):
    """Return `count` different surfaces without a defect."""
    return [create_surface_image(seed, **options) for seed in range(count)]


def save_image(image, path, **options):
    """Save `image`, creating the parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_classes(directory, colors=COLORS, count=3, first_seed=0):
    """Write `count` images per entry of `colors`, in one subdirectory per class."""
    for name, color in colors.items():
        for index in range(count):
            save_image(
                create_color_image(color, first_seed + index), directory / name / f"{index}.png"
            )
    return directory


def build_png_bytes(size, depth, color_type, rows=b"", chunks=()):
    """Assemble a PNG file from raw scanlines and chunks, for formats that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", *size, depth, color_type, 0, 0, 0)
    all_chunks = [(b"IHDR", header), *chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + tag + data + struct.pack(">I", zlib.crc32(tag + data))
        for tag, data in all_chunks
    )


def read_rows(text):
    """Parse CSV `text` into one dictionary per row."""
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


@dataclass
class CommandResult:
    """The exit status, standard output and standard error of a command."""

    status: int
    out: str
    err: str

    @property
    def rows(self):
        return read_rows(self.out)

    def get_column(self, name):
        """Return a column of the CSV output of a command that must have succeeded."""
        assert self.status == 0, self.err
        return [row[name] for row in self.rows]
