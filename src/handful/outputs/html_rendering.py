"""HTML rendering for the report and the labelling page: templates, thumbnails and overlays."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from handful.core.examples import compute_example_digest
from handful.data.images.decode import decode_image
from handful.data.images.depth import DepthScale
from handful.encoders.features import Features
from handful.outputs.diagnostics import format_count
from handful.outputs.heatmaps import PALETTE
from handful.utils.errors import UnreadableImage

_MAX_OVERLAY_SIDE = 128
# The package whose `templates` directory has the report and the shared components.
_TEMPLATE_PACKAGE = "handful.outputs"


def render_page(template_name: str, package: str = _TEMPLATE_PACKAGE, **context: Any) -> bytes:
    """Render a template of `package` to one UTF-8 page, with its styles and scripts inlined."""
    import jinja2  # Imported late, for start-up time.

    loaders = [jinja2.PackageLoader(name) for name in (package, _TEMPLATE_PACKAGE)]
    environment = jinja2.Environment(loader=jinja2.ChoiceLoader(loaders), autoescape=True)
    environment.filters["format_integer"] = "{:,}".format
    environment.filters["format_count"] = format_count
    return environment.get_template(template_name).render(**context).encode(errors="replace")


def render_thumbnail(
    path: str,
    max_side: int,
    scale: DepthScale,
    digest: str | None = None,
    quality: int = 85,
) -> bytes:
    """Return an upright, uncropped JPEG of at most `max_side` pixels on its longer side.

    Raises:
        UnreadableImage: The file is missing, cannot be decoded or does not match `digest`.
    """
    if not Path(path).is_file():
        raise UnreadableImage(f"{path}: the file no longer exists")
    try:
        if digest is not None and compute_example_digest(path) != digest:
            raise UnreadableImage(f"{path}: the file has changed since it was read")
    except OSError as error:
        raise UnreadableImage(f"{path}: {error.strerror}") from error
    image = decode_image(path, scale, max_side).to_pil_image()
    image.thumbnail((max_side, max_side))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=quality, optimize=True)
    return content.getvalue()


def render_heat_overlay(heat_map: Features, image_size: tuple[int, int]) -> bytes:
    """Return a transparent PNG of `heat_map`, with the aspect ratio of `image_size`."""
    scale = min(1.0, _MAX_OVERLAY_SIDE / max(image_size))
    width, height = (max(1, round(scale * length)) for length in image_size)
    levels = Image.fromarray((heat_map.astype(np.float32) * 255).astype(np.uint8))
    indices = np.asarray(levels.resize((width, height), Image.Resampling.BICUBIC))
    # One palette index for all transparent pixels keeps the file small.
    overlay = Image.fromarray(np.where(PALETTE[indices, 3] > 0, indices, 0))
    overlay.putpalette(PALETTE.tobytes(), "RGBA")
    content = io.BytesIO()
    overlay.save(content, "PNG")
    return content.getvalue()


def format_heat_gradient() -> str:
    """Return the visible range of the heat map's colour scale, as CSS colour stops."""
    visible_colours = PALETTE[PALETTE[:, 3] > 0]
    return ", ".join(f"#{colour.tobytes().hex()}" for colour in visible_colours[::16])
