"""URL parsing, listing and reading of image stores, without a cluster."""

import errno
import os
from pathlib import Path

import fsspec
import pytest
from helpers import create_color_image, save_image

from handful.data.discovery import ImageScan
from handful.distributed.addresses import StorageAddress
from handful.distributed.storage_errors import StorageError
from handful.distributed.stores import open_stores
from handful.utils import backoff
from handful.utils.errors import InputError, UnreadableImage

SPECIAL_NAMES = ["batch#2", "Möwe", "100%", "a%20b", "a b+c", "why?", "photos@2x"]


@pytest.fixture(autouse=True)
def delays(tmp_path, monkeypatch):
    """The retry delays in seconds, which are recorded instead of slept."""
    monkeypatch.chdir(tmp_path)
    recorded_delays = []
    monkeypatch.setattr(backoff, "sleep", recorded_delays.append)
    return recorded_delays


def write_image(path, color=(200, 0, 0)):
    save_image(create_color_image(color), Path(path))
    return Path(path).read_bytes()


def read_all_images(location):
    [store] = open_stores([location])
    return {path: store.read_image(path) for path, _ in store.list_images(ImageScan())}


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_file_url_path_is_literal(tmp_path, name):
    for decoy in ("batch", "a b", "why"):
        write_image(f"{decoy}/decoy.png", (0, 0, 0))
    content = write_image(f"{name}/1.png")
    address = f"file://{tmp_path}/{name}"
    assert read_all_images(address) == {f"{address}/1.png": content}


def test_s3_url_path_is_literal(s3):
    for decoy in ("batch", "a b", "why"):
        write_image(f"{decoy}/decoy.png", (0, 0, 0))
    contents = {name: write_image(f"{name}/1.png") for name in SPECIAL_NAMES}
    s3.upload_images(Path())
    for name, content in contents.items():
        assert read_all_images(s3.build_address(name)) == {f"s3://album/{name}/1.png": content}


def test_url_is_percent_decoded_if_literal_path_is_missing(tmp_path, s3):
    content = write_image("Möwe 1/1.png")
    s3.upload_images(Path())
    for address in ((tmp_path / "Möwe 1").as_uri(), s3.build_address("M%C3%B6we%201")):
        assert list(read_all_images(address).values()) == [content]


def test_listing_does_not_repeat_images_in_symlink_loop(tmp_path):
    write_image("photos/1.png")
    Path("photos/loop").symlink_to(tmp_path / "photos")
    assert len(read_all_images(f"file://{tmp_path}/photos")) == 1


@pytest.mark.parametrize(
    ("text", "public_name", "password"),
    [
        ("s3://key:a/b+c#d?e=f@album/x?region=y", "s3://album/x", "a/b+c#d?e=f"),
        ("s3://key:123/abc@album/x@2/", "s3://album/x@2", "123/abc"),
        ("s3://key:p@ss@album", "s3://album", "p@ss"),
        ("s3://album/12:30@home", "s3://album/12:30@home", None),
        ("hdfs://node:8020/a@b", "hdfs://node:8020/a@b", None),
        ("abfs://container@account/x?sig=abc", "abfs://container@account/x", None),
    ],
)
def test_address_separates_credentials_from_public_name(text, public_name, password):
    address = StorageAddress.from_string(text)
    assert (address.public_name, address.password) == (public_name, password)


@pytest.mark.parametrize("secret", ["a/b+c", "a%2Fb%2Bc"])
def test_arrow_receives_decoded_secret(s3, secret):
    [store] = open_stores([s3.build_address("x").replace("s3cr/et+1", secret)])
    assert store.file_system.__reduce__()[1][0]["secret_key"] == "a/b+c"


@pytest.mark.parametrize(
    "address", ["mock://user:first/second@album/x", "mock://album/x?token=first&sig=second"]
)
def test_open_stores_redacts_secrets_in_fsspec_error(address, monkeypatch):
    def raise_parse_error(location):
        raise ValueError(f"Cannot parse {location}: 'first' is no port")

    monkeypatch.setattr(fsspec, "url_to_fs", raise_parse_error)
    with pytest.raises(InputError, match="Cannot open mock://album/x") as error:
        open_stores([address])
    assert "first" not in str(error.value)
    assert "second" not in str(error.value)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ETIMEDOUT])
def test_local_read_retries_then_raises_storage_error(inject_read_errors, delays, code):
    write_image("photos/1.png")
    inject_read_errors(code, 4)
    with pytest.raises(StorageError, match=os.strerror(code)):
        read_all_images("photos")
    assert delays == [1, 4, 10]


def test_local_read_recovers_from_transient_error(inject_read_errors):
    content = write_image("photos/1.png")
    inject_read_errors(errno.EIO, 3)
    assert read_all_images("photos") == {"photos/1.png": content}


@pytest.mark.parametrize("code", [errno.EACCES, errno.ENOENT])
def test_local_read_reports_path_error_as_unreadable_image(inject_read_errors, delays, code):
    write_image("photos/1.png")
    inject_read_errors(code, 1)
    with pytest.raises(UnreadableImage, match=r"^photos/1\.png: "):
        read_all_images("photos")
    assert not delays


def test_local_read_reports_unmounted_volume_as_storage_error():
    Path("volume").mkdir()
    with pytest.raises(StorageError, match="no longer accessible"):
        open_stores(["volume"])[0].read_image("volume/1.png")


def test_local_listing_retries_then_raises_storage_error(monkeypatch, delays):
    def scan_or_fail(path):
        if Path(path).name == "day2":
            raise OSError(errno.EIO, "Input/output error")
        return scan_directory(path)

    write_image("photos/day1/1.png")
    write_image("photos/day2/1.png")
    scan_directory = os.scandir
    monkeypatch.setattr(os, "scandir", scan_or_fail)
    with pytest.raises(StorageError, match="day2: Input/output error"):
        read_all_images("photos")
    assert delays == [1, 4, 10]


def test_s3_listing_retries_then_raises_storage_error(s3, delays):
    write_image("photos/1.png")
    s3.upload_images(Path())
    s3.should_fail = lambda method, path: method == "GET"
    with pytest.raises(StorageError, match="s3://album/photos: "):
        read_all_images(s3.build_address("photos"))
    assert delays == [1, 4, 10]


def test_s3_read_recovers_from_transient_error(s3, delays):
    content = write_image("photos/1.png")
    s3.upload_images(Path())
    s3.should_fail = lambda method, path: path.endswith(".png") and len(delays) < 2
    assert list(read_all_images(s3.build_address("photos")).values()) == [content]
    assert delays == [1, 4]


@pytest.mark.parametrize(("name", "cause"), [("deleted.png", "no such file"), ("0.png", "empty")])
def test_s3_read_reports_deleted_or_empty_object_as_unreadable_image(s3, name, cause):
    Path("photos").mkdir()
    Path("photos/0.png").touch()
    s3.upload_images(Path())
    with pytest.raises(UnreadableImage, match=cause):
        open_stores([s3.build_address("photos")])[0].read_image(f"s3://album/photos/{name}")
