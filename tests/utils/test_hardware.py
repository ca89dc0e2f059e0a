import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import threadpoolctl

import handful
from handful.utils import hardware
from handful.utils.errors import SettingError


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(hardware, "_count_available_cores", lambda: 8)


@pytest.fixture
def thresholds(monkeypatch):
    """The values passed to `mallopt`, in order."""
    values = []
    libc = mock.Mock(mallopt=lambda _, value: values.append(value))
    monkeypatch.setattr(hardware, "_load_glibc", lambda: libc)
    monkeypatch.setattr(hardware, "_current_thresholds", hardware._DEFAULT_THRESHOLDS)
    return values


@pytest.mark.parametrize("count", [1, 2, 17, 1000])
def test_parallel_map_returns_all_results_in_order(eight_cores, count):
    assert list(hardware.map_in_parallel(str, range(count))) == list(map(str, range(count)))


def test_evaluate_limits_thread_pools_to_cpu_quota_and_restores_them(monkeypatch):
    torch = pytest.importorskip("torch")
    from research_helpers import make_gaussian_clusters  # Imports torch.

    def get_thread_counts():
        pools = hardware._get_blas_controller().lib_controllers
        return {torch.get_num_threads(), *(pool.num_threads for pool in pools)}

    class RecordingProtoNet(handful.ProtoNet):
        def adapt(self, support):
            observed_counts.update(get_thread_counts())
            return super().adapt(support)

    observed_counts = set()
    monkeypatch.setattr(hardware, "_count_available_cores", lambda: 1)
    torch.set_num_threads(2)
    try:
        with threadpoolctl.threadpool_limits(2, "blas"):
            handful.evaluate(
                RecordingProtoNet(), handful.EpisodeSampler(make_gaussian_clusters()), 2, "cpu"
            )
            assert observed_counts == {1}
            assert get_thread_counts() == {2}
    finally:
        torch.set_num_threads(1)


def test_keep_freed_memory_raises_malloc_thresholds(thresholds):
    handful.keep_freed_memory()
    assert thresholds == [2**30, 2**30]


def test_malloc_thresholds_are_restored_when_outermost_block_exits(thresholds):
    with pytest.raises(KeyError), hardware.keep_freed_memory_temporarily():
        with hardware.keep_freed_memory_temporarily():
            pass
        assert thresholds == [2**30, 2**30]
        raise KeyError
    assert thresholds[2:] == [2**26, 2**25]


def test_malloc_thresholds_from_environment_are_not_overridden(thresholds, monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000")
    with hardware.keep_freed_memory_temporarily():
        pass
    assert thresholds == []


def test_thread_limit_applies_only_to_calling_thread(eight_cores):
    with hardware.limit_threads(1), ThreadPoolExecutor(1) as other_thread:
        thread_ids = set(hardware.map_in_parallel(lambda _: threading.get_ident(), range(50)))
        assert thread_ids == {threading.get_ident()}
        assert other_thread.submit(hardware.get_core_count).result() == 8


def test_thread_limit_argument_overrides_environment_variable(eight_cores, monkeypatch):
    monkeypatch.setenv("HANDFUL_THREADS", "3")
    assert hardware.get_core_count() == 3
    with hardware.limit_threads(100):
        assert hardware.get_core_count() == 8


def test_thread_limit_rejects_non_integer_environment_variable(monkeypatch):
    monkeypatch.setenv("HANDFUL_THREADS", "all")
    with pytest.raises(SettingError, match="HANDFUL_THREADS"):
        hardware.get_core_count()
