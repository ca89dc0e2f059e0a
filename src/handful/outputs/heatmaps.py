"""Renders anomaly heat maps over their images, with one color scale for all images."""

import hashlib
import io
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from handful.data.discovery import HEATMAP_SUFFIX
from handful.data.images.decode import decode_image
from handful.data.images.depth import DepthScale
from handful.encoders.features import Features
from handful.utils.errors import InputError
from handful.utils.hardware import map_in_parallel
from handful.utils.progress import track_progress
from handful.utils.storage import compute_file_digest, fit_file_name, write_bytes

MAX_SIDE = 1280
# The PNG text chunk that identifies the image under a heat map.
_SOURCE_KEY = "handful-source"
# Red, green, blue and opacity at each value. The anomaly threshold is at 0.5, which a few patches
# of any good part come near. Yellows and browns would look like rust or stains, so there are none.
_COLOR_STOPS = {
    0.0: (60, 90, 255, 0),
    0.4: (60, 90, 255, 0),
    0.6: (90, 70, 255, 130),
    0.8: (220, 30, 220, 160),
    1.0: (255, 0, 70, 175),
}
PALETTE = np.stack(
    [
        np.interp(np.linspace(0, 1, 256), list(_COLOR_STOPS), channel)
        for channel in np.array([*_COLOR_STOPS.values()]).T
    ],
    axis=1,
).astype(np.uint8)


def draw_heat_map(canvas: Image.Image, heat_map: Features) -> None:
    """Draw `heat_map` over the whole of an upright image of any size, in place."""
    levels = Image.fromarray((heat_map.astype(np.float32) * 255).astype(np.uint8))
    resized = levels.resize(canvas.size, Image.Resampling.BICUBIC)
    layer = Image.fromarray(PALETTE[np.asarray(resized)])
    canvas.paste(layer, mask=layer)


def render_overlay(image: Any, heat_map: Features, scale: DepthScale) -> Image.Image:
    """Return the upright `image`, tinted where it departs from the examples."""
    canvas = decode_image(image, scale, MAX_SIDE).to_pil_image()
    canvas.thumbnail((MAX_SIDE, MAX_SIDE))
    draw_heat_map(canvas, heat_map)
    return canvas


def write_heatmaps(
    directory: Path, paths: Sequence[str], heat_maps: Sequence[Features], scale: DepthScale
) -> list[str]:
    """Write one PNG per image, and return an error message for each that failed.

    An existing heat map is replaced only if it shows the same file with the same content.
    """

    def write_heatmap(job: tuple[str, Features, PurePath]) -> str | None:
        path, heat_map, name = job
        content = io.BytesIO()
        metadata = PngImagePlugin.PngInfo()
        try:
            canvas = render_overlay(path, heat_map, scale)
            source_id = _compute_source_id(path)
            metadata.add_text(_SOURCE_KEY, source_id)
            canvas.save(content, "PNG", compress_level=1, pnginfo=metadata)
            with write_lock:  # The chosen name is unused only until the file exists.
                output_path = next(
                    candidate
                    for candidate in _iterate_output_paths(directory / name, Path(path))
                    if not os.path.lexists(candidate) or _read_source_id(candidate) == source_id
                )
                write_bytes(output_path, content.getvalue())
        except (InputError, OSError) as error:
            return str(error)
        return None

    write_lock = threading.Lock()
    jobs = list(zip(paths, heat_maps, get_heatmap_names(paths), strict=True))
    errors = []
    with track_progress("Drawing heat maps", len(jobs)) as meter:
        for error in map_in_parallel(write_heatmap, jobs):
            if error:
                errors.append(error)
            meter.advance()
    return errors


def get_heatmap_names(paths: Sequence[str]) -> list[PurePath]:
    """Return each heat map's path relative to the images' deepest common directory."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100
    levels = zip(*(path_parts[:-1] for path_parts in parts), strict=False)
    common_depth = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    # A first part can be a drive, if the drives differ.
    relative_parts = [
        [part.strip(":\\/") for part in path_parts[common_depth:]] for path_parts in parts
    ]
    return [
        PurePath(*parents, fit_file_name(name, HEATMAP_SUFFIX)) for *parents, name in relative_parts
    ]


def _iterate_output_paths(default_path: Path, image_path: Path) -> Iterator[Path]:
    """Yield `default_path`, then alternatives that include the image's directory name."""
    yield default_path
    stem = f"{image_path.name}.{image_path.resolve().parent.name}"
    for number in itertools.count(1):
        numbered_stem = stem if number == 1 else f"{stem}-{number}"
        yield default_path.with_name(fit_file_name(numbered_stem, HEATMAP_SUFFIX))


def _compute_source_id(path: str) -> str:
    identity = os.fsencode(os.path.realpath(path)) + compute_file_digest(path).encode()
    return hashlib.sha256(identity).hexdigest()


def _read_source_id(heatmap_path: Path) -> str | None:
    try:
        with Image.open(heatmap_path, formats=["PNG"]) as image:
            return image.info.get(_SOURCE_KEY)
    except OSError:
        return None
