"""Fitting a task's `DepthScale`: preserved contrast, and robustness to defects and outliers."""

import io
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest
import tifffile
from helpers import create_color_image, save_image
from PIL import Image

from handful import load_image
from handful.data.images import task_scale
from handful.data.images.depth import SENSOR_BITS_SCALE, DepthScale
from handful.data.images.task_scale import fit_depth_scale


def make_texture(seed=0):
    """Return a smooth texture that spans 0 to 1."""
    coarse = np.random.default_rng(seed).random((8, 8), np.float32)
    smooth = np.asarray(Image.fromarray(coarse).resize((96, 96), Image.Resampling.BICUBIC))
    return (1.2 * smooth.astype(float) - 0.1).clip(0, 1)


def make_counts(low, high, seed=0):
    return np.rint(low + (high - low) * make_texture(seed)).astype(np.uint16)


def decode_levels(image, scale):
    return np.asarray(load_image(image, scale)).astype(int)[..., 0]


def make_fluorescence_image(brightness, count=4, seed=0):
    """Return bright spots that cover about 0.1% of a noisy background."""
    generator = np.random.default_rng(seed)
    image = generator.poisson(100, (256, 256)).astype(np.uint16)
    for row, column in generator.integers(0, 250, (count, 2)):
        image[row : row + 5, column : column + 5] += brightness
    return image


def test_scale_preserves_relative_brightness_with_headroom():
    scale = fit_depth_scale(
        [make_counts(0, peak, seed) for peak in (300, 1000) for seed in range(3)]
    )
    peaks = [decode_levels(make_counts(0, peak, 9), scale).max() for peak in (100, 300, 1000, 1150)]
    np.testing.assert_allclose(np.divide(peaks, peaks[2]), [0.1, 0.3, 1, 1.15], atol=0.01)
    assert 200 < peaks[2] < peaks[3] < 255


@pytest.mark.parametrize(("low", "high"), [(0, 4095), (0, 700), (29000, 29250)])
@pytest.mark.parametrize("fault", ["one", "scattered", "column", "cluster", "dead", "stuck patch"])
def test_defective_pixels_do_not_affect_other_pixels(low, high, fault):
    faulty = np.zeros((96, 96), bool)
    if fault in ("scattered", "dead"):
        faulty = np.random.default_rng(0).random(faulty.shape) < 0.01
    else:
        regions = {"one": (5, 5), "column": np.s_[:, 7], "cluster": np.s_[3:6, 3:6]}
        faulty[regions.get(fault, np.s_[:20, :20])] = True
    value = np.uint16({"dead": 1, "stuck patch": 65535}.get(fault, 60000))
    clean = [make_counts(low, high, seed) for seed in range(4)]
    corrupted = [np.where(faulty, value, image) for image in clean]
    for scales in (
        (fit_depth_scale(clean), fit_depth_scale(corrupted)),
        (DepthScale(), DepthScale()),
    ):
        difference = decode_levels(clean[0], scales[0]) - decode_levels(corrupted[0], scales[1])
        assert np.abs(difference[~faulty]).max() <= 2


@pytest.mark.parametrize(
    ("low", "high", "value"), [(0, 4095, 65535), (0, 4095, 9000), (29000, 29250, 0)]
)
def test_isolated_defective_pixels_are_interpolated(low, high, value):
    clean = make_counts(low, high)
    corrupted, scale = clean.copy(), fit_depth_scale([clean])
    corrupted[::19, ::19] = value
    assert np.abs(decode_levels(corrupted, scale) - decode_levels(clean, scale)).max() < 20


def test_thin_bright_line_is_not_defect():
    image = make_counts(0, 1000)
    np.fill_diagonal(image, 9000)
    assert (decode_levels(image, fit_depth_scale([image])).diagonal()[1:-1] == 255).all()


@pytest.mark.parametrize("value", [1.01, np.nan, np.inf, -np.inf, -9999, 3.4e38])
def test_single_float_outlier_does_not_affect_other_pixels(value):
    image = make_texture().astype(np.float32)
    image[0, 0] = value
    for scale in (fit_depth_scale([image]), DepthScale()):
        np.testing.assert_allclose(
            decode_levels(image, scale)[1:], 255 * make_texture()[1:], atol=0.51
        )


@pytest.mark.parametrize("declared", ["tag", "mask", "nan"])
def test_missing_pixels_are_interpolated(declared):
    missing_mask = np.random.default_rng(0).random((96, 96)) < 0.02
    image = np.where(missing_mask, np.nan if declared == "nan" else -9999, make_texture()).astype(
        np.float32
    )
    if declared == "mask":
        image = np.ma.masked_array(image, missing_mask)
    elif declared == "tag":
        stream = io.BytesIO()
        tifffile.imwrite(stream, image, extratags=[(42113, "s", 0, "-9999")])
        image = stream.getvalue()
    assert np.abs(decode_levels(image, fit_depth_scale([image])) - 255 * make_texture()).max() < 20


@pytest.mark.parametrize(("dtype", "sentinel"), [("f4", -9999), ("i2", -32768), ("u2", 0)])
def test_undeclared_no_data_border_does_not_reduce_contrast(dtype, sentinel):
    image = make_counts(29000, 29250).astype(dtype)
    image[:40] = sentinel
    for scale in (fit_depth_scale([image]), DepthScale()):
        assert np.ptp(decode_levels(image, scale)[40:]) > 200


def test_all_nan_image_is_black():
    image = np.full((8, 8), np.nan)
    assert fit_depth_scale([image]) == DepthScale()
    assert not decode_levels(image, DepthScale()).any()


def test_narrow_range_keeps_contrast_and_offsets():
    scale = fit_depth_scale([make_counts(29000, 29200), make_counts(29050, 29250, 1)])
    cool, warm = (
        decode_levels(make_counts(29000, 29200, 2), scale),
        decode_levels(make_counts(29050, 29250, 2), scale),
    )
    assert np.ptp(cool) > 160
    assert (warm - cool).min() > 40


@pytest.mark.parametrize("background", [0, 100])
def test_sparse_spots_keep_relative_brightness(background):
    def make_frame(brightness, seed):
        image = make_fluorescence_image(brightness, seed=seed)
        return image if background else np.where(image < 200, 0, image)

    scale = fit_depth_scale(
        [make_frame(level, seed) for level in (1000, 3000) for seed in range(3)]
    )
    dim, bright = (
        decode_levels(make_frame(1000, 7), scale),
        decode_levels(make_frame(3000, 7), scale),
    )
    assert np.median(bright) < 12
    assert 50 < dim.max() < bright.max() / 2


def test_single_pixel_spots_stay_visible():
    image = make_fluorescence_image(0)
    image[10::50, 10::50] = 3000
    levels = decode_levels(image, fit_depth_scale([image]))
    assert levels[10::50, 10::50].min() > np.median(levels) + 100


@pytest.mark.parametrize(("dtype", "white"), [("u2", 65535), ("u2", 4095), ("f4", 1), ("f8", 255)])
def test_full_range_image_matches_8_bit_copy(dtype, white):
    references = [
        np.rint(255 * make_texture(seed) * gain) for seed, gain in enumerate((1, 0.9, 0.4))
    ]
    photos = [(reference * (white / 255)).astype(dtype) for reference in references]
    for scale in (fit_depth_scale(photos), DepthScale()):
        for photo, reference in zip(photos, references, strict=True):
            np.testing.assert_array_equal(decode_levels(photo, scale), reference)


def test_mixed_sample_types_decode_identically():
    reference = np.rint(100 + 100 * make_texture()).astype(np.uint8)
    images = [reference, reference.astype(np.uint16) * 257, reference / np.float32(255)]
    scale = fit_depth_scale(images)
    for image in images:
        np.testing.assert_array_equal(decode_levels(image, scale), reference)


def test_float_counts_share_integer_scale():
    scale = fit_depth_scale([make_counts(0, 300).astype(np.float32), make_counts(0, 1000)])
    assert scale.floats == scale.integers


@pytest.mark.parametrize("divisor", [1, 65535])
def test_unseen_sample_type_reuses_scale_of_same_unit(divisor):
    examples, new = [make_counts(0, 300), make_counts(0, 1000)], make_counts(0, 300, 1)
    scale = fit_depth_scale(examples)
    expected = decode_levels(new, scale)
    np.testing.assert_allclose(decode_levels(new / divisor, scale), expected, atol=1)
    scale = fit_depth_scale([example / divisor for example in examples])
    np.testing.assert_allclose(decode_levels(new, scale), expected, atol=1)


def test_unseen_sample_type_in_other_unit_is_scaled_per_image():
    scale = fit_depth_scale([make_counts(0, 1000)])
    np.testing.assert_allclose(
        decode_levels(make_texture(), scale), 255 * make_texture(), atol=0.51
    )


def test_out_of_range_image_keeps_contrast_and_brightness_order():
    scale = fit_depth_scale([make_counts(29000, 29250)])
    hot, cold = (
        decode_levels(make_counts(29500, 29750), scale),
        decode_levels(make_counts(28500, 28750), scale),
    )
    assert min(np.ptp(hot), np.ptp(cold)) > 60
    assert cold.max() < 100 < 155 < hot.min()


@pytest.mark.parametrize("outlier", [make_counts(0, 65535), np.zeros((9, 9), np.uint16)])
def test_outlier_example_does_not_affect_scale(outlier):
    examples = [make_counts(29000, 29250, seed) for seed in range(12)]
    assert fit_depth_scale([outlier, *examples]) == fit_depth_scale(examples)


def test_low_contrast_band_is_amplified_unless_image_is_colour():
    strong, weak = make_counts(0, 60000), make_counts(0, 3000, 1)
    channels, colours = np.dstack([strong, weak]), np.dstack([strong, weak, weak])
    assert np.asarray(load_image(channels, fit_depth_scale([channels])))[..., 1].max() > 120
    assert np.asarray(load_image(colours, fit_depth_scale([colours])))[..., 1].max() < 15


def test_sampling_is_independent_of_input_order(tmp_path, monkeypatch):
    paths = [tmp_path / f"{number}.tif" for number in range(40)]
    for number, path in enumerate(paths):
        tifffile.imwrite(path, make_counts(5000 + number, 6000 + 7 * number, number))
    reader = Mock(wraps=task_scale.read_raw_image)
    monkeypatch.setattr(task_scale, "read_raw_image", reader)
    monkeypatch.setattr(task_scale, "_MAX_IMAGES", 15)
    orders = [list(np.random.default_rng(seed).permutation(paths)) for seed in range(3)]
    assert len({fit_depth_scale(order) for order in orders}) == 1
    assert reader.call_count == 45


def test_8_bit_and_unreadable_images_are_not_decoded(tmp_path, monkeypatch):
    paths = [
        save_image(create_color_image((9, 9, 9)), tmp_path / f"a.{suffix}")
        for suffix in ("jpg", "png", "tif", "gif")
    ]
    monkeypatch.delattr(task_scale, "read_raw_image")
    assert not fit_depth_scale([*paths, tmp_path / "absent.png", b"junk", None]).is_fitted


def test_truncated_high_depth_file_is_skipped(tmp_path):
    content = save_image(Image.fromarray(make_counts(0, 60000)), tmp_path / "a.png").read_bytes()
    assert fit_depth_scale([content[:200], make_counts(0, 900)]) == fit_depth_scale(
        [make_counts(0, 900)]
    )


@pytest.mark.parametrize(
    "scale", [DepthScale(), SENSOR_BITS_SCALE, fit_depth_scale([make_counts(0, 900)])]
)
def test_scale_round_trips_through_json(scale):
    copy = msgspec.json.decode(msgspec.json.encode(scale), type=DepthScale)
    assert (copy, repr(copy), hash(copy)) == (scale, repr(scale), hash(scale))
    assert copy.is_fitted == (scale != DepthScale())


@pytest.mark.parametrize(
    ("values", "dtype", "levels"),
    [
        ([0, 100, 255], "u2", [0, 100, 255]),
        ([0, 300, 1000], "u2", [0, 75, 249]),
        ([0, 4000, 65535], "u2", [0, 16, 255]),
        ([np.nan, 0.25, 1], "f4", [0, 64, 255]),
        ([0, 0.25, 1.01], "f4", [0, 0, 1]),
        ([-100, 0, 300], "i4", [0, 64, 255]),
    ],
)
def test_sensor_bits_scale_matches_saved_models(tmp_path, values, dtype, levels):
    path = save_image(Image.fromarray(np.array([values], dtype)), tmp_path / "a.tif")
    assert decode_levels(path, SENSOR_BITS_SCALE).tolist() == [levels]
