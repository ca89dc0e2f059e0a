"""An unchanged file is not read again, and a modified file never hits the feature cache."""

import hashlib
import os
import time
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import create_color_image, save_image

from handful.data.images.depth import DepthScale
from handful.encoders import encoding, file_signatures
from handful.encoders.encoding import LoadedBackbone, encode_images

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Needs a file's change time")


@pytest.fixture
def path_encoder(tiny_encoder):
    """A function that returns the features of a list of paths."""
    backbone = LoadedBackbone(tiny_encoder, tiny_encoder.preprocessing)

    def encode_paths(paths, use_cache=True):
        return encode_images([backbone], paths, DepthScale(), use_cache=use_cache).features[0]

    return encode_paths


@pytest.fixture
def hashed_paths(monkeypatch):
    """The paths of the files that have been hashed."""
    paths = []
    original_digest = hashlib.file_digest

    def record_digest(stream, algorithm):
        paths.append(stream.name)
        return original_digest(stream, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", record_digest)
    return paths


def wait_for_min_file_age(monkeypatch):
    monkeypatch.setattr(file_signatures, "MIN_FILE_AGE_NS", 20_000_000)
    time.sleep(0.03)


def write_bitmap(path, color=(200, 40, 40)):
    return str(save_image(create_color_image(color, size=(128, 128)), path))


def overwrite_middle_bytes(path):
    """Modify the file, preserving its size, its first and last bytes, and its mtime."""
    before = os.stat(path)  # noqa: PTH116
    with open(path, "r+b") as file:  # noqa: PTH123
        file.seek(5000)
        file.write(bytes(30_000))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_unchanged_files_are_not_hashed_again(path_encoder, hashed_paths, tmp_path, monkeypatch):
    old = [write_bitmap(tmp_path / f"{n}.bmp", (40 * n,) * 3) for n in range(4)]
    wait_for_min_file_age(monkeypatch)
    first = path_encoder(old)
    hashed_paths.clear()
    new = write_bitmap(tmp_path / "new.bmp")
    np.testing.assert_array_equal(path_encoder([*old, new])[:4], first)
    assert hashed_paths == [new]


def test_edit_with_restored_mtime_invalidates_cache(path_encoder, tmp_path, monkeypatch):
    path = write_bitmap(tmp_path / "a.bmp")
    wait_for_min_file_age(monkeypatch)
    before = path_encoder([path])
    overwrite_middle_bytes(path)
    wait_for_min_file_age(monkeypatch)
    np.testing.assert_array_equal(path_encoder([path]), path_encoder([path], use_cache=False))
    assert not np.array_equal(path_encoder([path]), before)


def test_concurrent_write_does_not_corrupt_cache(path_encoder, tmp_path, monkeypatch):
    path, copy_path = write_bitmap(tmp_path / "a.bmp"), write_bitmap(tmp_path / "twin.bmp")
    wait_for_min_file_age(monkeypatch)
    original_decode = encoding.decode_image

    def modify_and_decode(*arguments):
        overwrite_middle_bytes(path)
        return original_decode(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(encoding, "decode_image", modify_and_decode)
        path_encoder([path])
    np.testing.assert_array_equal(
        path_encoder([copy_path]), path_encoder([copy_path], use_cache=False)
    )


@pytest.mark.parametrize(
    ("age", "fraction", "has_signature"),
    [(9, 123_456_789, True), (9, 120_000_000, False), (-1, 7, False)],
)
def test_coarse_or_recent_ctime_has_no_signature(
    tmp_path, monkeypatch, age, fraction, has_signature
):
    ctime_ns = (int(time.time()) - age) * 10**9 + fraction
    status = SimpleNamespace(
        st_dev=1, st_ino=1, st_size=40_000, st_mtime_ns=0, st_ctime_ns=ctime_ns
    )
    with open(write_bitmap(tmp_path / "a.bmp"), "rb") as file, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(os, "fstat", lambda _: status)
        assert bool(file_signatures.compute_file_signature(file.fileno())) == has_signature
