import io

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from helpers import build_png_bytes, create_color_image, save_image
from PIL import Image, ImageCms, ImageOps

from handful import load_image
from handful.data.images.decode import decode_image, load_pixels
from handful.data.images.depth import DepthScale
from handful.data.images.preprocessing import Preprocessing
from handful.utils.errors import UnreadableImage

PREPROCESSING = Preprocessing(16, (0.5,) * 3, (0.5,) * 3)
RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def load_rgb_array(image):
    result = load_image(image)
    assert result.mode == "RGB"
    return np.asarray(result).astype(int)


def encode_16_bit_png(samples, chunks=()):
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[samples.shape[2]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    return build_png_bytes(samples.shape[1::-1], 16, colour_type, rows, chunks)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp", "gif", "webp", "avif", "heic"])
def test_supported_format_round_trips_colour(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    path = save_image(Image.new("RGB", (64, 48), (200, 90, 30)), tmp_path / f"a.{suffix}")
    assert load_rgb_array(path).shape == (48, 64, 3)
    assert np.abs(load_rgb_array(path) - (200, 90, 30)).max() <= 4


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGBA", "CMYK"])
def test_image_mode_matches_rgb_conversion(tmp_path, mode):
    image = create_color_image((120, 130, 140)).convert(mode)
    pixels = load_pixels(save_image(image, tmp_path / "a.tif"), PREPROCESSING)
    np.testing.assert_allclose(pixels, load_pixels(image.convert("RGB"), PREPROCESSING), atol=1)


def test_transparent_pixels_become_white(tmp_path):
    pixels = np.array([[(255, 0, 0, 0), (0, 0, 255, 0), (0, 0, 0, 128), (9, 8, 7, 255)]], np.uint8)
    expected = [[[255] * 3, [255] * 3, [127] * 3, [9, 8, 7]]]
    assert load_rgb_array(pixels).tolist() == expected
    assert (
        load_rgb_array(save_image(Image.fromarray(pixels), tmp_path / "a.png")).tolist() == expected
    )


@pytest.mark.parametrize(("suffix", "mode", "key"), [("gif", "P", 0), ("png", "RGB", (0, 0, 0))])
def test_transparency_key_becomes_white(tmp_path, suffix, mode, key):
    path = save_image(Image.new(mode, (4, 4)), tmp_path / f"a.{suffix}", transparency=key)
    assert (load_rgb_array(path) == 255).all()


@pytest.mark.parametrize("depth", [2, 4])
def test_low_depth_transparency_key_becomes_white(tmp_path, depth):
    two_samples = bytes([1 << (8 - depth)])  # 1, which is transparent, and then 0
    content = build_png_bytes((2, 1), depth, 0, b"\0" + two_samples, [(b"tRNS", b"\0\1")])
    (tmp_path / "a.png").write_bytes(content)
    assert load_rgb_array(tmp_path / "a.png")[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png_is_scaled_by_sensor_bit_depth(tmp_path, bits, channels):
    samples = np.repeat(RAMP[..., None] * (2**bits - 1), channels, 2).round()
    if channels % 2 == 0:
        samples[..., -1] = 65535
    (tmp_path / "a.png").write_bytes(encode_16_bit_png(samples))
    assert np.abs(load_rgb_array(tmp_path / "a.png") - 255 * RAMP[..., None]).max() <= 1


@pytest.mark.parametrize(("dtype", "top"), [("<u2", 4095), (">u2", 65535), ("i4", 4095), ("f4", 1)])
def test_high_depth_greyscale_tiff_and_pil_image_are_scaled(tmp_path, dtype, top):
    image = Image.fromarray((RAMP * top).astype(dtype))
    for source in (image, save_image(image, tmp_path / "a.tif")):
        assert np.abs(load_rgb_array(source) - 255 * RAMP[..., None]).max() <= 1


def test_transparent_samples_do_not_affect_range(tmp_path):
    samples = np.array([[(4095, 4095, 0, 65535), (65535, 0, 0, 0)]])
    (tmp_path / "a.png").write_bytes(encode_16_bit_png(samples))
    assert load_rgb_array(tmp_path / "a.png").tolist() == [[[255, 255, 0], [255, 255, 255]]]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_orientation_is_applied_exactly_once(tmp_path, orientation, suffix):
    upright = create_color_image((128, 128, 128))
    raw_image = upright.copy()
    raw_image.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)  # The inverse rotation.
    raw_image = Image.fromarray(np.asarray(ImageOps.exif_transpose(raw_image)))
    exif = Image.Exif()
    exif[274] = orientation
    path = save_image(raw_image, tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    with Image.open(path) as opened:
        for source in (path, opened, load_image(path)):
            np.testing.assert_array_equal(load_rgb_array(source), upright)
            np.testing.assert_array_equal(
                load_pixels(source, PREPROCESSING), load_pixels(upright, PREPROCESSING)
            )


def test_invalid_metadata_is_ignored(tmp_path):
    image = create_color_image((90, 90, 90))
    path = save_image(image, tmp_path / "a.png", exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")
    np.testing.assert_array_equal(load_rgb_array(path), image)


def test_icc_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    renamed = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    path = save_image(Image.new("RGB", (4, 4), "red"), tmp_path / "a.png", icc_profile=renamed)
    assert np.abs(load_rgb_array(path) - (0, 0, 255)).max() <= 2


def test_load_image_does_not_modify_input():
    image = create_color_image((1, 2, 3))
    image.info["note"] = "mine"
    assert load_image(image) is not image
    assert image.info == {"note": "mine"}


def test_large_jpeg_is_decoded_at_reduced_size(tmp_path, monkeypatch):
    path = save_image(Image.new("RGB", (4000, 3000), (10, 200, 30)), tmp_path / "a.jpg")
    sizes = []
    resize = Preprocessing.resize

    def record_size(preprocessing, image):
        sizes.append(image.size)
        return resize(preprocessing, image)

    monkeypatch.setattr(Preprocessing, "resize", record_size)
    assert np.abs(load_pixels(path, PREPROCESSING).astype(int) - (10, 200, 30)).max() <= 2
    assert sizes == [(500, 375)]


def test_center_crop_keeps_central_square():
    pixels = np.zeros((16, 48), np.uint8)
    pixels[:, 16:32] = 255
    assert (load_pixels(pixels, PREPROCESSING) == 255).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"just text", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (build_png_bytes((8, 8), 8, 0, bytes(range(4)) * 18)[:45], "truncated"),
        (build_png_bytes((20000, 20000), 8, 0), "limit"),
    ],
)
def test_unreadable_file_error_names_path_and_cause(tmp_path, content, cause):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(UnreadableImage, match=rf"bad\.jpg: .*{cause}"):
        load_image(tmp_path / "bad.jpg")


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", ["png", "jp2", "jp2 of 12 bits", "pnm", "pnm of 12 bits"])
def test_high_depth_formats_preserve_sample_values(kind, channels):
    samples = (3000 + 250 * np.dstack([RAMP, 1 - RAMP, RAMP.T])[..., :channels]).astype(np.uint16)
    bits = 12 if "12" in kind else 16
    if kind.startswith("jp2"):
        content = imagecodecs.jpeg2k_encode(samples.squeeze(), bitspersample=bits, reversible=True)
    elif kind.startswith("pnm"):
        header = f"P{5 if channels == 1 else 6} 8 8 {2**bits - 1}\n"
        content = header.encode() + samples.astype(">u2").tobytes()
    else:
        content = encode_16_bit_png(samples)
    pixels = np.asarray(load_image(content, DepthScale([(3000, 3255)])))
    np.testing.assert_array_equal(pixels[..., :channels], samples - 3000)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("foreground", "background"), [("white", 0), ("black", 255)])
def test_foreground_on_transparent_background_stays_visible(tmp_path, mode, foreground, background):
    image = Image.new("RGBA", (200, 200), (255, 255, 255, 0))
    image.paste(foreground, (0, 1, 200, 2))
    pixels = load_rgb_array(save_image(image.convert(mode), tmp_path / "a.png"))
    assert (pixels[1] == 255 - background).all()
    assert (pixels[2:] == background).all()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_linear_profile_is_applied_regardless_of_name(tmp_path, mode):
    if mode == "L":
        profile = imagecodecs.cms_profile("gray", gamma=1.0)
    else:
        srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        curve = srgb_profile.index(b"para")
        profile = srgb_profile[:curve] + b"curv" + bytes(8) + srgb_profile[curve + 12 :]
    path = save_image(Image.new(mode, (4, 4), "#373737"), tmp_path / "a.png", icc_profile=profile)
    assert np.abs(load_rgb_array(path) - 128).max() <= 1


@pytest.mark.parametrize("kind", ["heic", "avif"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "encoded_colour", "expected"),
    [
        (12, 13, (200, 100, 50), (215, 93, 31)),  # Display P3
        (1, 13, (200, 100, 50), (200, 100, 50)),
        (1, 8, (55, 55, 55), (128, 128, 128)),  # Linear
        (9, 16, (148, 148, 148), (255, 255, 255)),  # HDR, at reference white
    ],
)
def test_nclx_colour_space_is_applied(kind, primaries, transfer, encoded_colour, expected):
    image, stream = Image.new("RGB", (64, 64), encoded_colour), io.BytesIO()
    if kind == "heic":
        colour_codes = {"color_primaries": primaries, "transfer_characteristics": transfer}
        pillow_heif.from_pillow(image).save(
            stream, quality=-1, matrix_coefficients=6, **colour_codes
        )
    else:
        stream.write(
            imagecodecs.avif_encode(np.array(image), primaries=primaries, transfer=transfer)
        )
    assert np.abs(load_rgb_array(stream) - expected).max() <= 3


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_animation_decodes_first_frame_with_warning(tmp_path, suffix, caplog):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    path = save_image(first, tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    assert np.abs(load_rgb_array(path) - (255, 0, 0)).max() <= 2
    assert caplog.messages == [f"{path}: only the first of its frames is used."]


def test_decoded_image_has_oriented_size_and_supports_several_preprocessings(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    path = save_image(
        create_color_image((90, 20, 200), size=(400, 300)), tmp_path / "a.jpg", exif=exif
    )
    decoded = decode_image(path, DepthScale(), 32)
    assert decoded.size == (300, 400)
    assert decoded.preprocess(Preprocessing(8, (0,), (1,))).shape == (8, 8, 1)
    np.testing.assert_array_equal(
        decoded.preprocess(PREPROCESSING), load_pixels(path, PREPROCESSING)
    )
