"""Decode each TIFF variant that tifffile writes, and compare with the original samples."""

import io
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from handful import load_image
from handful.data.images.depth import DepthScale
from handful.data.images.task_scale import fit_depth_scale
from handful.utils.errors import UnreadableImage

ROWS, COLUMNS = np.mgrid[0:1:40j, 0:1:48j]
RGB = np.stack([ROWS, COLUMNS, 1 - (ROWS + COLUMNS) / 2], 2)
GREY = (ROWS + COLUMNS) / 2

RANGES = {"u1": (0, 255), "u2": (0, 4095), "u4": (0, 3e9), "u8": (0, 1e15), "i1": (-100, 100)}
RANGES |= {"i2": (-1000, 3000), "i4": (10**9, 10**9 + 900), "i8": (-1e12, 1e12)}
RANGES |= {"f2": (0, 1), "f4": (-3, 5), "f8": (1e-9, 3e-9), "c8": (0, 1)}
LAYOUTS = {
    "plain": {},
    "big-endian": {"byteorder": ">"},
    "BigTIFF": {"bigtiff": True},
    "big-endian BigTIFF": {"bigtiff": True, "byteorder": ">"},
    "strips": {"rowsperstrip": 7},
    "tiles": {"tile": (16, 32)},
    "deflated tiles": {"tile": (32, 16), "compression": "zlib"},
    **{name: {"compression": name} for name in ("lzw", "packbits", "zstd", "lzma")},
}


def encode_bands(values, planar=False, **options):
    """Return a TIFF file of `values`, whose last axis is the band axis."""
    if values.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
        values = values.transpose(2, 0, 1) if planar else values
    return encode_tiff(values, **options)


def encode_tiff(values, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, values, **options)
    return stream.getvalue()


def make_samples(fractions, dtype):
    low, high = RANGES[dtype]
    values = low + fractions * (high - low)
    return (values.round() if dtype[0] in "ui" else values).astype(dtype)


def assert_decodes_to(content, fractions, dtype="u2", tolerance=1.6):
    scale = DepthScale([RANGES[dtype]], [RANGES[dtype]])
    expected = np.broadcast_to(255 * np.atleast_3d(fractions), RGB.shape)
    np.testing.assert_allclose(load_image(content, scale), expected, atol=tolerance)


@pytest.mark.parametrize("dtype", RANGES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_sample_types_are_decoded(dtype, layout):
    def assert_round_trip(fractions, expected, photometric, planar=False):
        values = make_samples(fractions, dtype)
        content = encode_bands(values, planar, photometric=photometric, **LAYOUTS[layout])
        assert_decodes_to(content, expected, dtype)
        assert fit_depth_scale([content]).is_fitted == (dtype != "u1")

    assert_round_trip(GREY, GREY, "minisblack")
    assert_round_trip(GREY, 1 - GREY, "miniswhite")
    for planar in (False, True):
        assert_round_trip(RGB, RGB, "rgb", planar)
        assert_round_trip(RGB, RGB, "linear_raw", planar)
        assert_round_trip(RGB, RGB, "minisblack", planar)
        assert_round_trip(RGB[..., :2], RGB * (1, 1, 0), "minisblack", planar)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("byteorder", "<>")
def test_predictors_are_decoded(dtype, planar, byteorder):
    options = {"compression": "zlib", "predictor": True, "byteorder": byteorder}
    assert_decodes_to(
        encode_bands(make_samples(RGB, dtype), planar, photometric="rgb", **options), RGB, dtype
    )


@pytest.mark.parametrize("compression", ["jpeg", "jpeg2000", "jpegxl", "png", "webp", "lerc"])
def test_image_codecs_match_tifffile(compression):
    content = encode_bands(make_samples(RGB, "u1"), photometric="rgb", compression=compression)
    np.testing.assert_allclose(load_image(content), tifffile.imread(io.BytesIO(content)), atol=4)


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 6, 10, 12, 14])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_packed_samples_are_rescaled(bits, photometric):
    values = np.rint(GREY * (2**bits - 1)).astype("u2" if bits > 8 else "u1" if bits > 1 else "?")
    content = encode_tiff(values, photometric=photometric, bitspersample=bits)
    fractions = values / (2**bits - 1)
    expected = 255 * (fractions if photometric == "minisblack" else 1 - fractions)
    np.testing.assert_allclose(np.asarray(load_image(content))[..., 0], expected, atol=1)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_palette_is_applied(dtype):
    colours = np.random.default_rng(0).integers(0, 256, (3, np.iinfo(dtype).max + 1), "u2")
    indices = make_samples(GREY, dtype)
    content = encode_tiff(indices, photometric="palette", colormap=colours * 257)
    np.testing.assert_array_equal(load_image(content), colours.T[indices])


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("photometric", ["separated", "ycbcr", "cielab", "icclab"])
def test_colour_spaces_are_converted_to_rgb(photometric, bits, compression, planar):
    image = Image.fromarray(make_samples(RGB / 2 + 0.25, "u1"))
    if photometric.endswith("lab"):
        profiles = [ImageCms.createProfile(name) for name in ("sRGB", "LAB")]
        lab = ImageCms.buildTransform(*profiles, "RGB", "LAB").apply(image)
        image = lab.convert("RGB")  # Eight bits of Lab are coarse.
        offset = 128 if photometric == "icclab" else 0
        values = np.asarray(lab) ^ np.array([0, offset, offset], "u1")
    else:
        values = np.asarray(image.convert("CMYK" if photometric == "separated" else "YCbCr"))
    values = values if bits == 8 else values.astype("u2") << 8
    options = {"subsampling": (1, 1)} if photometric == "ycbcr" else {}
    content = encode_bands(
        values, planar, photometric=photometric, compression=compression, **options
    )
    np.testing.assert_allclose(load_image(content), np.asarray(image, int), atol=3)


@pytest.mark.parametrize("photometric", ["cfa", "depth_map", "semantic_mask", "mask"])
def test_other_single_band_photometrics_decode_as_greyscale(photometric):
    values = GREY > 0.5 if photometric == "mask" else make_samples(GREY, "u2")
    assert_decodes_to(encode_tiff(values, photometric=photometric), values / values.max())


@pytest.mark.parametrize(("dtype", "opaque"), [("u1", 255), ("u2", 65535), ("f2", 1)])
@pytest.mark.parametrize("alpha_type", ["assocalpha", "unassalpha"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("bands", [1, 3])
def test_alpha_is_composited_on_white(dtype, opaque, alpha_type, planar, compression, bands):
    colours, alpha = RGB[..., :bands], np.round(2 * COLUMNS[..., None]) / 2
    values = make_samples(colours * alpha if alpha_type == "assocalpha" else colours, dtype)
    content = encode_bands(
        np.concatenate([values, (alpha * opaque).astype(dtype)], 2),
        planar,
        photometric="rgb" if bands == 3 else "minisblack",
        extrasamples=[alpha_type],
        compression=compression,
    )
    assert_decodes_to(content, colours * alpha + 1 - alpha, dtype, tolerance=3)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize(
    "kind", [{"imagej": True}, {"ome": True}, {}, {"imagej": True, "truncate": True}]
)
@pytest.mark.parametrize("channels", [2, 3])
def test_channel_pages_are_merged(dtype, kind, channels, caplog):
    planes = make_samples(RGB[..., :channels], dtype).transpose(2, 0, 1)
    options = {"photometric": "minisblack", **kind}
    expected = RGB * (1, 1, channels - 2)
    assert_decodes_to(encode_tiff(planes, metadata={"axes": "CYX"}, **options), expected, dtype)
    assert not caplog.messages
    stack = np.stack([planes, planes[::-1]])
    assert_decodes_to(encode_tiff(stack, metadata={"axes": "ZCYX"}, **options), expected, dtype)
    assert "first of its frames" in caplog.text


def test_channel_pages_are_merged_when_channel_axis_is_first():
    planes = make_samples(RGB, "u2").transpose(2, 0, 1)
    stack = np.stack([planes, 0 * planes], axis=1)
    assert_decodes_to(
        encode_tiff(stack, ome=True, photometric="minisblack", metadata={"axes": "CZYX"}), RGB
    )


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("bands", [4, 13])
@pytest.mark.parametrize("layout", ["interleaved", "planar", "unnamed axes", "rgb and more"])
def test_multi_band_file_uses_first_three_bands_with_warning(dtype, bands, layout, caplog):
    values = make_samples(np.dstack([RGB, *[GREY] * (bands - 3)]), dtype)
    if layout == "unnamed axes":
        content = encode_tiff(values, photometric="minisblack")
    else:
        photometric = "rgb" if layout == "rgb and more" else "minisblack"
        extra = ["unspecified"] * (bands - (3 if photometric == "rgb" else 1))
        content = encode_bands(
            values, layout == "planar", photometric=photometric, extrasamples=extra
        )
    assert_decodes_to(content, RGB, dtype)
    assert caplog.messages == ["an image in memory: only the first three of its bands are used."]


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(
    "options", [{}, {"metadata": None}, {"volumetric": True, "tile": (16, 16)}]
)
def test_multi_frame_file_uses_first_frame_with_warning(dtype, options, caplog):
    frames = make_samples(np.stack([GREY, ROWS, COLUMNS]), dtype)
    assert_decodes_to(encode_tiff(frames, photometric="minisblack", **options), GREY, dtype)
    assert caplog.messages == ["an image in memory: only the first of its frames is used."]


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_reduced_resolution_page_is_not_frame(dtype, caplog):
    stream, values = io.BytesIO(), make_samples(GREY, dtype)
    with tifffile.TiffWriter(stream) as file:
        file.write(values, metadata=None)
        file.write(values[::4, ::4], subfiletype=1, metadata=None)
    assert_decodes_to(stream, GREY, dtype)
    assert not caplog.messages


def test_decode_warnings_are_rate_limited(tmp_path, caplog):
    content = encode_bands(np.zeros((4, 4, 5), "u2"), photometric="minisblack")
    for number in range(30):
        (tmp_path / f"{number}.tif").write_bytes(content)
        load_image(tmp_path / f"{number}.tif")
    assert len(caplog.messages) == 4
    assert "0.tif" in caplog.messages[0]
    assert "Further warnings" in caplog.messages[-1]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_high_depth_orientation_matches_8_bit_copy(orientation):
    tags = [(274, "H", 1, orientation)]
    high_depth_file, reference_file = (
        encode_tiff(make_samples(ROWS * GREY, t), extratags=tags) for t in ("u2", "u1")
    )
    np.testing.assert_allclose(
        load_image(high_depth_file), np.asarray(load_image(reference_file), int), atol=1
    )


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byte_count", [6, 60, 400])
def test_truncated_file_is_rejected(dtype, compression, byte_count):
    content = encode_bands(make_samples(RGB, dtype), photometric="rgb", compression=compression)
    with pytest.raises(UnreadableImage, match=r"truncated|damaged"):
        load_image(content[:byte_count])


def test_oversized_file_is_rejected_before_decoding():
    stream = io.BytesIO(encode_tiff(np.zeros((4, 4), "f8")))
    with tifffile.TiffFile(stream) as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages.first.tags[tag].overwrite(50_000)
    with pytest.raises(UnreadableImage, match="limit"):
        load_image(stream)


def test_common_formats_do_not_import_tifffile_or_imagecodecs(tmp_path):
    paths = [str(tmp_path / f"a.{suffix}") for suffix in ("jpg", "png", "tif")]
    for path in paths:
        Image.new("RGB", (8, 8)).save(path)
    program = (
        "import sys, handful\n"
        "from handful.data.images.task_scale import fit_depth_scale\n"
        "fit_depth_scale(sys.argv[1:]), [handful.load_image(path) for path in sys.argv[1:]]\n"
        "assert not {'tifffile', 'imagecodecs'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, *paths], check=True)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f2", "f4"])
@pytest.mark.parametrize("planar", [False, True])
def test_data_band_tagged_as_alpha_is_not_composited(dtype, planar, caplog):
    infrared = np.random.default_rng(0).uniform(0.1, 0.6, GREY.shape)
    infrared[0, :3] = 1  # Saturated pixels.
    values = make_samples(np.dstack([RGB, infrared]), dtype)
    content = encode_bands(values, planar, photometric="rgb", extrasamples=["unassalpha"])
    assert_decodes_to(content, RGB, dtype)
    assert "first three of its bands" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "alpha", "opaque_value"),
    [
        ("u2", COLUMNS, 65535),
        ("u1", COLUMNS, 255),
        ("u2", 0 * GREY + 0.5, 65535),
        ("u2", ROWS > 0.5, 4095),
    ],
)
def test_gradient_or_mask_tagged_as_alpha_is_composited(dtype, alpha, opaque_value):
    values = np.dstack([make_samples(RGB, dtype), np.round(alpha * opaque_value).astype(dtype)])
    content = encode_bands(values, photometric="rgb", extrasamples=["unassalpha"])
    assert_decodes_to(content, (RGB - 1) * alpha[..., None] + 1, dtype, tolerance=3)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize(
    "thumbnail_options", [{"subfiletype": 1}, {"subfiletype": 1, "subifds": 1}, {}]
)
def test_leading_thumbnail_is_skipped(dtype, metadata, thumbnail_options, caplog):
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream) as file:
        file.write(
            make_samples(RGB[::4, ::4], "u1"),
            photometric="rgb",
            metadata=metadata,
            **thumbnail_options,
        )
        file.write(make_samples(RGB, dtype), photometric="rgb", metadata=metadata)
    assert_decodes_to(stream, RGB, dtype)
    assert fit_depth_scale([stream]).is_fitted == (dtype == "u2")
    assert not caplog.messages


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("compression", [None, "zlib", "lzw", "zstd", "packbits"])
@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 8}, {"tile": (16, 16)}])
@pytest.mark.parametrize(
    "tags",
    [["ImageLength"], ["ImageWidth", "ImageLength"], ["ImageWidth", "ImageLength", "RowsPerStrip"]],
)
def test_file_with_fewer_pixels_than_declared_is_rejected(dtype, compression, layout, tags):
    values = make_samples(GREY, dtype)
    stream = io.BytesIO(encode_tiff(values, compression=compression, metadata=None, **layout))
    with tifffile.TiffFile(stream) as file:
        for tag in file.pages.first.tags:
            if tag.name in tags:
                tag.overwrite(9_000)
    with pytest.raises(UnreadableImage, match="damaged"):
        load_image(stream)


def test_sparse_file_is_zero_filled():
    tiles = iter([np.full((16, 16), 200, "u1"), None, None, None])
    stream = io.BytesIO()
    tifffile.imwrite(stream, tiles, shape=(32, 32), dtype="u1", tile=(16, 16))
    pixels = np.asarray(load_image(stream))
    assert (pixels[:16, :16] == 200).all()
    assert (pixels[16:] == 0).all()


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("1", "group4"),
        ("RGB", "jpeg"),
        ("RGB", "tiff_lzw"),
        ("L", "tiff_adobe_deflate"),
        ("L", "packbits"),
    ],
)
def test_blank_image_at_maximum_compression_ratio_is_accepted(mode, compression):
    stream = io.BytesIO()
    Image.new(mode, (2048, 2048)).save(stream, "TIFF", compression=compression, strip_size=2**30)
    assert load_image(stream).size == (2048, 2048)
