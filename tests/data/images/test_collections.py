"""Image containers and iterables: each item decodes correctly, or the container is rejected."""

import io
import itertools
import tempfile
import zipfile

import numpy as np
import pytest
import tifffile
from helpers import create_color_image, save_image
from PIL import Image, ImageSequence

from handful import load_image
from handful.data.images.collections import collect_images, iter_images
from handful.utils.errors import InputError, UnreadableImage

STACK = np.stack([create_color_image((50 * number, 90, 200), number) for number in range(5)])
GREYS = STACK[..., 0]


def make_tensor(values, **options):
    return pytest.importorskip("torch").tensor(values, **options)


@pytest.fixture
def paths(tmp_path):
    return [
        save_image(Image.fromarray(image), tmp_path / f"{n}.png") for n, image in enumerate(STACK)
    ]


def assert_decodes_to(images, expected=STACK):
    """Compare the pixels after consuming all of `images`, as batching does."""
    loaded = np.stack([load_image(image) for image in collect_images(images)])
    np.testing.assert_array_equal(loaded if expected.ndim == 4 else loaded[..., 0], expected)


@pytest.mark.parametrize(
    "container",
    [
        list,
        tuple,
        iter,
        np.array,
        lambda paths: np.array([str(path) for path in paths]),
        lambda paths: np.array(paths)[:, None],
        lambda paths: dict.fromkeys(paths).keys(),
        lambda paths: dict(enumerate(paths)).values(),
        lambda paths: [path.read_bytes() for path in paths],
        lambda paths: [memoryview(path.read_bytes()) for path in paths],
        lambda paths: [io.BytesIO(path.read_bytes()) for path in paths],
    ],
)
def test_file_containers_decode_in_order(paths, container):
    assert_decodes_to(container(paths))


def test_pandas_objects_are_read_by_position(paths):
    pandas = pytest.importorskip("pandas")
    for images in ([str(path) for path in paths], list(STACK), [Image.fromarray(a) for a in STACK]):
        series = pandas.Series(images, index=[4, 4, 0, 9, 1])
        assert_decodes_to(series)
        assert_decodes_to(series.to_frame("image"))


def test_data_frame_with_two_columns_is_rejected(paths):
    pandas = pytest.importorskip("pandas")
    with pytest.raises(InputError, match="2 columns"):
        collect_images(pandas.DataFrame({"path": paths, "label": "a"}))


@pytest.mark.parametrize("make_array", [np.array, make_tensor])
def test_stacked_arrays_decode_in_any_layout(make_array):
    assert_decodes_to(make_array(STACK))
    assert_decodes_to(make_array(STACK.transpose(0, 3, 1, 2)))
    assert_decodes_to(make_array(STACK.transpose(0, 3, 1, 2) / 255))
    assert_decodes_to(make_array(GREYS), GREYS)
    assert_decodes_to(make_array(GREYS[:, None]), GREYS)
    assert_decodes_to(make_array(GREYS[..., None]), GREYS)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ("a.png", "single"),
        (b"content", "single"),
        (io.BytesIO(b"two\nlines"), "single"),
        (create_color_image((0, 0, 0)), "single"),
        (STACK[0], "single"),
        (GREYS[0], "one grey image"),
        (np.zeros((3, 32, 32)), "one image or 3 grey"),
        (np.zeros((64, 64, 13)), "one image or 64 grey"),
        (np.zeros((2, 2, 8, 8, 3)), "shape"),
        (np.zeros((5, 1)), "encoder=None"),
        ({"a.png", "b.png"}, "no order"),
        ({"a.png": "cat"}, "dictionary"),
        (None, "NoneType"),
    ],
)
def test_invalid_container_is_rejected_before_iteration(images, cause):
    with pytest.raises(InputError, match=cause):
        iter_images(images)


def test_frame_iterator_is_accepted_and_repeated_frame_is_rejected(tmp_path):
    first, *others = map(Image.fromarray, STACK)
    with Image.open(
        save_image(first, tmp_path / "a.tif", save_all=True, append_images=others)
    ) as file:
        assert_decodes_to(ImageSequence.Iterator(file))
        with pytest.raises(InputError, match="repeats one object"):
            collect_images(list(ImageSequence.Iterator(file)))


@pytest.mark.parametrize("make_array", [np.array, make_tensor])
def test_reused_buffer_is_copied_per_item(make_array):
    buffer = make_array(STACK[0])

    def generate_frames():
        for image in STACK:
            np.asarray(buffer)[:] = image
            yield buffer

    assert_decodes_to(generate_frames())


@pytest.mark.parametrize("opener", [Image.open, lambda path: path.open("rb")])
def test_file_closed_after_yield_is_still_readable(paths, opener):
    def generate_files():
        for path in paths:
            with opener(path) as file:
                yield file

    assert_decodes_to(generate_files())


def test_yielded_image_keeps_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    paths = [
        save_image(create_color_image((9, 9, 9)), tmp_path / f"a.{suffix}", exif=exif)
        for suffix in ("jpg", "tif")
    ]
    assert_decodes_to(map(Image.open, paths), np.stack([load_image(path) for path in paths]))


def test_zip_members_and_spooled_files_are_readable(paths, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in paths:
            archive.write(path, path.name)
        assert_decodes_to(map(archive.open, archive.namelist()))
    with tempfile.SpooledTemporaryFile() as upload:
        upload.write(paths[0].read_bytes())
        assert_decodes_to([upload, upload], STACK[[0, 0]])


def test_unreadable_item_does_not_affect_other_items(paths):
    with paths[0].open("rb") as closed, Image.open(paths[0]) as unloaded:
        pass
    with paths[0].open() as text:
        items = collect_images(iter([closed, unloaded, text, (STACK[0], "label"), STACK[0]]))
    for item, cause in zip(items, ["closed", "closed", "'rb'", "tuple"], strict=False):
        with pytest.raises(UnreadableImage, match=cause):
            load_image(item)
    assert_decodes_to(items[-1:], STACK[:1])


def test_iter_images_consumes_input_lazily():
    numbers = itertools.count()
    next(iter_images(f"{number}.png" for number in numbers))
    assert next(numbers) == 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image / 255,
        lambda image: image.astype(np.float32),
        lambda image: image.astype(np.int64),
        lambda image: (image.astype(np.uint16) * 257).astype(">u2"),
        lambda image: np.dstack([image / 255, np.ones(image.shape[:2])]),
        lambda image: np.asfortranarray(image)[None],
        lambda image: make_tensor(image / 255, requires_grad=True).permute(2, 0, 1),
    ],
)
def test_array_dtype_and_layout_do_not_change_pixels(convert):
    np.testing.assert_array_equal(load_image(convert(STACK[2])), STACK[2])


def test_boolean_and_two_channel_arrays_are_decoded():
    mask = GREYS[2] > 100
    assert_decodes_to([mask], 255 * mask[None])
    assert_decodes_to([STACK[2, ..., :2]], STACK[2:3] * (1, 1, 0))


def test_high_depth_fourth_band_is_not_alpha(caplog):
    bands = np.dstack([STACK[2], GREYS[1]]).astype(np.uint16) * 16
    np.testing.assert_allclose(load_image(bands), STACK[2].astype(int), atol=1)
    assert "first three" in caplog.text


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.zeros(9), "bytes"), (np.zeros((9, 9, 9)), "three bands"), (STACK, "batch")],
)
def test_array_with_invalid_shape_is_rejected(array, cause):
    with pytest.raises(UnreadableImage, match=cause):
        load_image(array)


def test_high_depth_pil_image_keeps_low_bits(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK[2].astype(np.uint16) * 16, photometric="rgb")
    with Image.open(tmp_path / "a.tif") as image:
        np.testing.assert_array_equal(load_image(image), load_image(tmp_path / "a.tif"))
