import os
import stat
from types import SimpleNamespace

import platformdirs
import pytest

from handful.encoders.feature_cache import FeatureCache
from handful.utils import cache

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")

GRAPH_NAME = f"{'a' * 64}.onnx"


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDFUL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def open_feature_cache():
    FeatureCache(SimpleNamespace(fingerprint="ab" * 32, shape=(4,))).close()


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_public_paths(root):
    paths = [root, *root.rglob("*")]
    return {str(p.relative_to(root)) for p in paths if stat.S_IMODE(p.stat().st_mode) & 0o077}


def test_new_cache_is_private(root):
    with cache.write_private_file("graphs", root / "graphs" / GRAPH_NAME) as stream:
        stream.write(b"graph")
    open_feature_cache()
    assert (len(list(root.rglob("*"))), list_public_paths(root)) == (4, set())


def test_built_graph_is_private(tiny_encoder, prepared_cache):
    assert list((prepared_cache / "graphs").iterdir())
    assert list_public_paths(prepared_cache / "graphs") == set()


def test_existing_default_cache_becomes_private(root, monkeypatch):
    monkeypatch.delenv("HANDFUL_CACHE")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda *_, **__: root)
    create_files(root, "features/handful-features-1.sqlite", f"graphs/{GRAPH_NAME}")
    open_feature_cache()
    assert list_public_paths(root) == set()


def test_custom_cache_directory_with_other_files_keeps_its_mode(root):
    user_files = {"notes.txt", "features/mine.csv", "datasets/mine.csv"}
    create_files(root, *user_files, "features/handful-features-1.sqlite", f"graphs/{GRAPH_NAME}")
    open_feature_cache()
    assert list_public_paths(root) == {".", "features", "datasets", *user_files}
