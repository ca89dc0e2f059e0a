import itertools
import sys
import time
from pathlib import Path

import pytest

from handful.utils import openmp

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP on Linux")


def list_thread_ids():
    return {task.name for task in Path("/proc/self/task").iterdir()}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_idle_thread_team_exists_only_during_contention(two_threads, monkeypatch):
    def simulate_contention():
        monkeypatch.setattr(openmp, "_count_preemptions", itertools.count(0, 1000).__next__)

    def simulate_idle():
        monkeypatch.setattr(openmp, "_count_preemptions", lambda: 0)

    monkeypatch.setattr(openmp, "_POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(openmp, "_IDLE_TIMEOUT_SECONDS", 0.05)
    values = torch.rand(10**6)
    expected_sum = values.sum()
    initial_ids = list_thread_ids()
    simulate_idle()
    with openmp.limit_spin_waiting(torch):
        time.sleep(0.05)
        [monitor_id] = list_thread_ids() - initial_ids
        simulate_contention()
        wait_until(lambda: len(list_thread_ids() - initial_ids) > 1)
        assert (values.sum(), torch.get_num_threads()) == (expected_sum, 2)
        simulate_idle()
        wait_until(lambda: list_thread_ids() - initial_ids == {monitor_id})
        simulate_contention()
        wait_until(lambda: len(list_thread_ids() - initial_ids) > 1)
    wait_until(lambda: not list_thread_ids() - initial_ids)
