import errno
import os

import pytest

from handful.utils import cache
from handful.utils.errors import InputError, SettingError
from handful.utils.storage import atomic_write, write_bytes


def test_atomic_write_preserves_old_file_when_disk_is_full(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_bytes(b"old")
    with pytest.raises(InputError, match=r"labels\.csv: No space"), atomic_write(path) as stream:
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.skipif(os.name != "posix", reason="POSIX modes and links")
def test_atomic_write_preserves_mode_and_symlinks(tmp_path):
    path, link = tmp_path / "a", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    write_bytes(link, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_cache_eviction_deletes_oldest_files_and_ignores_unrelated_files(monkeypatch):
    monkeypatch.setenv("HANDFUL_CACHE_LIMIT_MB", "1")
    directory = cache.get_directory("datasets")
    old, new, unrelated = (directory / f"{name}.npy" for name in ("a" * 64, "b" * 64, "mine"))
    for age, path in enumerate([unrelated, old, new]):
        write_bytes(path, bytes(400_000))
        os.utime(path, (age, age))
    cache.evict_files("datasets", 400_000)
    assert set(directory.iterdir()) == {new, unrelated}
    cache.clear("datasets")
    assert set(directory.iterdir()) == {unrelated}


def test_cache_limit_rejects_non_integer(monkeypatch):
    monkeypatch.setenv("HANDFUL_CACHE_LIMIT_MB", "2GB")
    with pytest.raises(SettingError, match="HANDFUL_CACHE_LIMIT_MB"):
        cache.get_size_limit()
