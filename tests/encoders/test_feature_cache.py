import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from handful.encoders.feature_cache import FeatureCache
from handful.utils import cache

NAMESPACE = SimpleNamespace(fingerprint="ab" * 32, shape=(4,))
FEATURES = np.arange(4, dtype=np.float32)


@pytest.fixture
def other_connection():
    with closing(FeatureCache(NAMESPACE)) as store:
        store.put(b"old", FEATURES)
    with closing(
        sqlite3.connect(cache.list_files("features")[0], isolation_level=None)
    ) as database:
        yield database


def get_busy_timeout_ms(store):
    return store._database.execute("PRAGMA busy_timeout").fetchone()[0]


def test_exclusive_lock_times_out_once_and_cache_recovers_after_release(other_connection, caplog):
    other_connection.execute("BEGIN EXCLUSIVE")
    with closing(FeatureCache(NAMESPACE)) as first:
        assert 0 < get_busy_timeout_ms(first) <= 500
        assert first.get(b"old") is None
        assert get_busy_timeout_ms(first) == 0
        first.put(b"lost", FEATURES)
    with closing(FeatureCache(NAMESPACE)) as second:
        assert get_busy_timeout_ms(second) == 0
        assert second.get(b"old") is None
        other_connection.execute("ROLLBACK")
        np.testing.assert_array_equal(second.get(b"old"), FEATURES)
        second.put(b"new", FEATURES)
    assert other_connection.execute("SELECT count(*) FROM features").fetchone() == (2,)
    assert caplog.text.count("another process locks it") == 1


@pytest.mark.parametrize("statements", ["BEGIN IMMEDIATE", "BEGIN; SELECT * FROM features"])
def test_write_lock_does_not_block_reads(other_connection, statements):
    for statement in statements.split(";"):
        other_connection.execute(statement).fetchall()
    with closing(FeatureCache(NAMESPACE)) as store:
        for index in range(600):
            store.put(b"%d" % index, FEATURES)
        assert get_busy_timeout_ms(store) == 0
        np.testing.assert_array_equal(store.get(b"old"), FEATURES)
