import hashlib
import io
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import tifffile
from helpers import create_color_image, save_image

from handful.data.images.decode import reset_decode_notices
from handful.data.images.depth import SENSOR_BITS_SCALE, DepthScale
from handful.data.images.preprocessing import Preprocessing
from handful.encoders import feature_cache
from handful.encoders.encoding import LoadedBackbone, encode_images
from handful.encoders.feature_cache import FeatureCache
from handful.encoders.features import CONTENT_ID_BYTES
from handful.utils import cache


class CountingBackend:
    preprocessing = Preprocessing(8, (0.5,) * 3, (0.5,) * 3)
    shape = (192,)
    batch_size = 4
    is_cacheable = True

    def __init__(self, fingerprint="ab" * 32):
        self.fingerprint = fingerprint
        self.batch_sizes = []

    def encode(self, pixels):
        self.batch_sizes.append(len(pixels))
        return np.reshape(pixels, (len(pixels), -1)).astype(np.float32)


def encode_with_backend(backend, paths, use_cache, scale=None):
    backbone = LoadedBackbone(backend, backend.preprocessing)
    return encode_images([backbone], paths, scale or DepthScale(), use_cache=use_cache)


def encode_and_count(paths, use_cache=True, scale=None, **options):
    """Return the features of `paths` and the number of cache misses."""
    backend = CountingBackend(**options)
    return encode_with_backend(backend, paths, use_cache, scale).features[0], sum(
        backend.batch_sizes
    )


@pytest.fixture
def paths(examples):
    return sorted(examples.rglob("*.png"))


def test_cache_key_depends_on_content_backend_and_depth_scale(paths, tmp_path):
    first, encoded_count = encode_and_count(paths)
    assert encoded_count == 9
    paths[0] = shutil.copy(paths[0], tmp_path / "renamed.png")
    save_image(create_color_image((0, 0, 0)), paths[5])
    second, encoded_count = encode_and_count(paths)
    assert encoded_count == 1
    assert (first == second).all(1).tolist() == [row != 5 for row in range(9)]
    assert encode_and_count(paths, fingerprint="cd" * 32)[1] == 9
    assert encode_and_count(paths, scale=SENSOR_BITS_SCALE)[1] == 9


def test_disabled_cache_is_neither_written_nor_read(paths):
    encode_and_count(paths, use_cache=False)
    assert not cache.list_files("features")
    encode_and_count(paths)
    assert encode_and_count(paths, use_cache=False)[1] == 9


def test_cache_hit_repeats_decoder_warnings(paths, tmp_path, caplog):
    def collect_warnings():
        reset_decode_notices()
        caplog.clear()
        features, encoded_count = encode_and_count([animation, multispectral, *paths])
        return features, encoded_count, sorted(caplog.messages)

    animation, multispectral = tmp_path / "animation.gif", tmp_path / "bands.tif"
    create_color_image((200, 0, 0)).save(animation, append_images=[create_color_image((0, 200, 0))])
    bands = np.random.default_rng(0).integers(0, 4096, (16, 16, 6), np.uint16)
    tifffile.imwrite(multispectral, bands, photometric="minisblack", planarconfig="contig")
    expected_features, _, expected_warnings = collect_warnings()
    features, encoded_count, warnings = collect_warnings()
    assert (encoded_count, len(warnings), warnings) == (0, 2, expected_warnings)
    np.testing.assert_array_equal(features, expected_features)


@pytest.fixture
def uploads(paths):
    content = [path.read_bytes() for path in paths]
    return [
        content[0],
        io.BytesIO(content[1]),
        create_color_image((9, 9, 9)),
        np.zeros((8, 8, 3), np.uint8),
    ]


def test_in_memory_image_features_are_not_written_to_disk(paths, uploads):
    encode_and_count([*uploads, paths[-1]])
    with closing(sqlite3.connect(cache.list_files("features")[0])) as database:
        assert database.execute("SELECT count(*) FROM features").fetchone() == (1,)


def test_in_memory_images_are_encoded_once_per_process(uploads):
    expected, _ = encode_and_count(uploads)
    features, encoded_count = encode_and_count(uploads)
    assert (encoded_count, encode_and_count(uploads, fingerprint="cd" * 32)[1]) == (0, 4)
    np.testing.assert_array_equal(features, expected)


def test_memory_cache_evicts_least_recently_used_entry(uploads, monkeypatch):
    monkeypatch.setattr(feature_cache, "MEMORY_CACHE_BYTES", 2 * (192 + CONTENT_ID_BYTES) * 4)
    for index in (0, 1, 0, 2):
        encode_and_count([uploads[index]])
    assert (encode_and_count([uploads[0]])[1], encode_and_count([uploads[1]])[1]) == (0, 1)


def test_environment_variable_persists_in_memory_image_features(uploads, monkeypatch):
    monkeypatch.setenv("HANDFUL_CACHE_IN_MEMORY_IMAGES", "1")
    encode_and_count(uploads)
    feature_cache.memory_cache.clear()
    assert encode_and_count(uploads)[1] == 0


def test_unreadable_images_are_reported_by_input_index(paths):
    all_features, _ = encode_and_count(paths)
    paths[1].write_bytes(b"")
    paths[6].unlink()
    result = encode_with_backend(CountingBackend(), paths, use_cache=False)
    assert list(result.errors) == [1, 6]
    np.testing.assert_array_equal(result.features[0], np.delete(all_features, [1, 6], 0))


@pytest.mark.parametrize("truncated_size", [10, 20_000, 40_000, -9000])
def test_truncated_cache_is_rebuilt(paths, truncated_size):
    expected, _ = encode_and_count(paths)
    [database_path] = cache.list_files("features")
    database_path.write_bytes(database_path.read_bytes()[:truncated_size])
    np.testing.assert_array_equal(encode_and_count(paths)[0], expected)
    encode_and_count(paths)
    assert encode_and_count(paths)[1] == 0


def test_entry_with_wrong_checksum_is_ignored(paths):
    expected, _ = encode_and_count(paths)
    with closing(sqlite3.connect(cache.list_files("features")[0])) as database, database:
        database.execute("UPDATE features SET data = zeroblob(768)")
    np.testing.assert_array_equal(encode_and_count(paths)[0], expected)


def test_unwritable_cache_only_logs_warning(paths, cache_root, caplog):
    (cache_root / "features").write_text("not a directory")
    np.testing.assert_array_equal(
        encode_and_count(paths)[0], encode_and_count(paths, use_cache=False)[0]
    )
    assert "without the feature cache" in caplog.text


def test_concurrent_encodings_share_cache(paths, caplog):
    expected, _ = encode_and_count(paths, use_cache=False)
    with ThreadPoolExecutor(6) as pool:
        for features, _ in pool.map(encode_and_count, [paths] * 12):
            np.testing.assert_array_equal(features, expected)
    assert encode_and_count(paths)[1] == 0
    assert not caplog.text


def test_cache_evicts_oldest_entries_at_size_limit(monkeypatch):
    monkeypatch.setenv("HANDFUL_CACHE_LIMIT_MB", "1")
    digests = [hashlib.sha256(str(index).encode()).digest() for index in range(3000)]
    with closing(FeatureCache(CountingBackend())) as store:
        for digest in digests:
            store.put(digest, np.ones(192, np.float32))
    assert 500_000 < cache.compute_size("features") <= 10**6
    with closing(FeatureCache(CountingBackend())) as store:
        assert store.get(digests[0]) is None
        assert store.get(digests[-1]).sum() == 192
