"""`handful download`, against local servers."""

import hashlib
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from handful.research.datasets.origins import ORIGINS
from handful.utils import backoff, progress

CIFAR_ARCHIVE = "cifar-100-binary.tar.gz"


@contextmanager
def serve_http(handler):
    """Serve on a free loopback port, and yield the base URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def archive_directory(tmp_path, examples, monkeypatch):
    """Small replacements for the archives, whose checksums replace the published ones."""
    directory = tmp_path / "archives"
    for dataset_name in ("omniglot", "cifar100"):
        checksums = {}
        for archive_name in ORIGINS[dataset_name].archives:
            stem = archive_name.split(".")[0]
            archive_format = "zip" if archive_name.endswith("zip") else "gztar"
            shutil.copytree(examples, tmp_path / "content" / stem)
            path = shutil.make_archive(directory / stem, archive_format, tmp_path / "content", stem)
            checksums[archive_name] = f"md5:{hashlib.md5(Path(path).read_bytes()).hexdigest()}"
        origin = replace(ORIGINS[dataset_name], archives=checksums)
        monkeypatch.setitem(ORIGINS, dataset_name, origin)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return directory


@pytest.fixture
def mirror(archive_directory):
    """A server of `archive_directory`, with its `url` and the paths of its `requests`."""
    requests = []

    class RecordingHandler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    with serve_http(partial(RecordingHandler, directory=archive_directory)) as url:
        yield SimpleNamespace(url=url, requests=requests)


@pytest.fixture
def range_server(archive_directory, tmp_path, monkeypatch):
    """A server of byte ranges of `CIFAR_ARCHIVE`. `byte_limits` truncates its next responses."""
    content = (archive_directory / CIFAR_ARCHIVE).read_bytes()
    state = SimpleNamespace(content=content, byte_limits=[], sent_bytes=0, headers=[])

    class RangeHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.headers.append(self.headers)
            offset = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            body = content[offset:]
            self.send_response(206 if body else 416)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if state.byte_limits:
                body = body[: state.byte_limits.pop(0)]
            state.sent_bytes += len(body)
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr(backoff, "sleep", lambda _: None)
    with serve_http(RangeHandler) as url:
        state.command = ("download", "cifar100", "-o", tmp_path / "data", "--mirror", url)
        yield state


def test_download_resumes_interrupted_transfer(handful, range_server):
    range_server.byte_limits = [100] * 6
    assert handful(*range_server.command).status == 0
    assert range_server.sent_bytes == len(range_server.content)


def test_download_resumes_partial_file_of_failed_command(handful, range_server):
    range_server.byte_limits = [500, 0, 0, 0]
    result = handful(*range_server.command)
    assert result.status == 1
    assert "the connection was interrupted" in result.err
    assert handful(*range_server.command).status == 0
    assert range_server.sent_bytes == len(range_server.content)


def test_download_reuses_complete_partial_file(handful, range_server, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "cifar-100-binary.tar.part").write_bytes(range_server.content)
    assert handful(*range_server.command).status == 0
    assert range_server.sent_bytes == 0


def test_download_reports_progress(handful, range_server, monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    assert "Megabytes downloaded" in handful(*range_server.command).err


def test_download_does_not_send_hub_token(handful, range_server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_example")
    handful(*range_server.command)
    assert [headers["Authorization"] for headers in range_server.headers] == [None]


@pytest.mark.parametrize(("name", "image_count"), [("omniglot", 18), ("cifar100", 9)])
def test_repeated_download_restores_files_from_local_archive(
    handful, mirror, tmp_path, name, image_count
):
    directory = tmp_path / "data"
    command = ("download", name, "-o", directory, "--mirror", mirror.url)
    assert handful(*command).status == 0
    paths = sorted(directory.rglob("*.png"))
    assert len(paths) == image_count
    expected = [path.read_bytes() for path in paths]
    paths[0].unlink()
    paths[1].write_text("corrupt")
    (directory / "notes.txt").write_text("user content")

    assert handful(*command).status == 0
    assert [path.read_bytes() for path in sorted(directory.rglob("*.png"))] == expected
    assert len(mirror.requests) == len(ORIGINS[name].archives)
    assert (directory / "notes.txt").read_text() == "user content"


@pytest.mark.parametrize("directory", ["omniglot", "new/../data/omniglot", "."])
def test_download_accepts_relative_directory(handful, mirror, tmp_path, monkeypatch, directory):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    assert handful("download", "omniglot", "-o", directory, "--mirror", mirror.url).status == 0
    assert len(list(Path(directory).glob("images_*/*/*.png"))) == 18
    assert len(list(Path().rglob("*.png"))) == 18


def test_download_deletes_archive_with_wrong_checksum(handful, mirror, archive_directory, tmp_path):
    archive = archive_directory / CIFAR_ARCHIVE
    archive.write_bytes(archive.read_bytes() + b"\0")
    result = handful("download", "cifar100", "-o", tmp_path / "data", "--mirror", mirror.url)
    assert result.status == 1
    assert "does not match" in result.err
    assert list((tmp_path / "data").iterdir()) == []


def test_download_reports_missing_archive(handful, mirror, archive_directory, tmp_path):
    (archive_directory / CIFAR_ARCHIVE).unlink()
    result = handful("download", "cifar100", "-o", tmp_path / "data", "--mirror", mirror.url)
    assert result.status == 1
    assert "get it elsewhere" in result.err
    assert list((tmp_path / "data").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("cub", 1, "caltech.edu"),
        ("mini-imagenet", 1, "image-net.org"),
        ("sinusoid", 2, "nothing to download"),
        ("omniglott", 2, "Did you mean 'omniglot'"),
    ],
)
def test_download_explains_unavailable_dataset(handful, tmp_path, name, status, message):
    result = handful("download", name, "-o", tmp_path / "data")
    assert result.status == status
    assert message in result.err
