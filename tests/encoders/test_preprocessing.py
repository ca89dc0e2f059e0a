import numpy as np
import pytest
from PIL import Image

from handful.data.images.decode import load_pixels
from handful.data.images.preprocessing import Preprocessing
from handful.utils.errors import SettingError

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.2, 0.2)


def create_smooth_image(size):
    colors = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(colors).resize(size, Image.Resampling.BICUBIC)


@pytest.mark.parametrize("size", [(400, 200), (150, 600), (300, 300)])
@pytest.mark.parametrize(
    ("mode", "crop"),
    [
        ("center", 0.8),
        ("squash", 1),
        ("squash", 0.8),
        ("squash", 1.2),
        ("border", 1),
        ("border", 0.8),
    ],
)
def test_crop_mode_matches_timm(size, mode, crop):
    timm_data = pytest.importorskip("timm.data")
    image = create_smooth_image(size)
    transform = timm_data.create_transform(
        96, crop_pct=crop, crop_mode=mode, interpolation="bicubic", mean=MEAN, normalize=False
    )
    actual = load_pixels(image, Preprocessing(96, MEAN, STD, crop, crop_mode=mode))
    assert np.abs(actual - transform(image).movedim(0, 2).float().numpy()).mean() < 1


def test_stored_preprocessing_without_crop_mode_is_backward_compatible():
    image = create_smooth_image((192, 96))
    stored = {"size": 96, "mean": [*MEAN], "std": [*STD]}
    central = load_pixels(image, Preprocessing(**stored, crop=1.15))
    np.testing.assert_array_equal(central, image.crop((48, 0, 144, 96)))
    stretched = load_pixels(image, Preprocessing(**stored, crop=0))
    np.testing.assert_array_equal(stretched, image.resize((96, 96)))


def test_border_is_equal_for_grayscale_and_rgb():
    preprocessing = Preprocessing(8, MEAN, STD, crop_mode="border")
    line = Image.new("L", (500, 1), 9)
    pixels = load_pixels(line, preprocessing)
    np.testing.assert_array_equal(pixels, load_pixels(line.convert("RGB"), preprocessing))
    assert (pixels[3] == 9).all()
    assert "(102, 128, 153)" in preprocessing.describe()


def test_unknown_crop_mode_is_rejected():
    with pytest.raises(SettingError, match="center, squash or border"):
        Preprocessing(8, MEAN, STD, crop_mode="pad")


TILED = Preprocessing(16, MEAN, STD, crop_mode="squash", tile_aspect=3)


@pytest.mark.parametrize(
    ("size", "tiles"), [((30, 30), 1), ((90, 30), 1), ((91, 30), 2), ((30, 181), 3), ((9000, 1), 8)]
)
def test_tile_count_is_minimum_within_aspect_limit(size, tiles):
    assert load_pixels(Image.new("L", size), TILED).shape == (16 * tiles, 16, 3)


@pytest.mark.parametrize("axis", [0, 1])
def test_tiles_preserve_orientation_and_order(axis):
    shape = (48, 16, 3) if axis == 0 else (16, 48, 3)
    tiles = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    expected = np.concatenate([Image.fromarray(tile).resize((16, 16)) for tile in tiles])
    np.testing.assert_array_equal(load_pixels(np.concatenate(tiles, axis), TILED), expected)
