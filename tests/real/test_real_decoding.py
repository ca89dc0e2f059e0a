"""Decoding of files that other programs wrote."""

import numpy as np
import pytest

from handful import load_image


@pytest.mark.parametrize("name", ["minisblack-1c", "rgb-3c"])
def test_16_bit_tiff_matches_8_bit_version(real_data, name):
    actual = load_image(real_data / f"formats/tiff/{name}-16b.tiff")
    expected = load_image(real_data / f"formats/tiff/{name}-8b.tiff")
    assert np.abs(np.asarray(actual, float) - np.asarray(expected)).mean() < 2


@pytest.mark.parametrize(
    "patterns",
    [["exif/*"], ["avif/kimono.avif", "avif/kimono.rotate90.avif"]],
    ids=["exif", "avif"],
)
def test_orientation_metadata_is_applied(real_data, patterns):
    paths = [path for pattern in patterns for path in sorted(real_data.glob(f"formats/{pattern}"))]
    first, *others = (np.asarray(load_image(path).reduce(20), float) for path in paths)
    assert max(np.abs(other - first).mean() for other in others) < 3
