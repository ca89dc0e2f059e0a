"""Device selection, with mocked CUDA GPUs."""

from contextlib import contextmanager

import pytest
import torch

from handful.research.episodes import devices
from handful.utils.errors import SettingError

ARCHITECTURES = ["sm_75", "sm_80", "sm_90a", "sm_100"]


@pytest.fixture
def gpu_mock(monkeypatch):
    def mock_gpu(capability, architectures):
        return_values = {"is_available": True, "device_count": 1, "get_device_name": "Card"}
        return_values |= {"get_device_capability": capability, "get_arch_list": architectures}
        for name, value in return_values.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    devices._detect_device.cache_clear()
    yield mock_gpu
    devices._detect_device.cache_clear()


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [
        ((7, 5), ARCHITECTURES),
        ((8, 9), ARCHITECTURES),
        ((10, 0), ARCHITECTURES),
        ((12, 0), [*ARCHITECTURES, "compute_100"]),
        ((9, 4), ["gfx942"]),
    ],
)
def test_choose_device_selects_gpu_with_compatible_kernels(gpu_mock, capability, architectures):
    gpu_mock(capability, architectures)
    assert devices.choose_device("auto").type == devices.choose_device("cuda:0").type == "cuda"


@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (12, 0)])
def test_choose_device_falls_back_to_cpu_and_warns_once_without_kernels(
    gpu_mock, caplog, capability
):
    gpu_mock(capability, ARCHITECTURES)
    assert [devices.choose_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count("not built for this GPU, Card") == 1
    with pytest.raises(SettingError, match="not built for this GPU"):
        devices.choose_device("cuda")


@pytest.fixture
def current_gpu(monkeypatch):
    """Mock `torch.cuda.device`. The last item of the returned list is the current GPU's index."""
    indices = [0]

    @contextmanager
    def select_device(device):
        indices.append(indices[-1] if device.index is None else device.index)
        yield
        indices.pop()

    monkeypatch.setattr(torch.cuda, "device", select_device)
    return indices


@pytest.mark.parametrize(("name", "expected_index"), [("cuda", 0), ("cuda:1", 1)])
def test_seed_torch_seeds_only_the_selected_gpu(current_gpu, monkeypatch, name, expected_index):
    seeds = {}
    monkeypatch.setattr(
        torch.cuda, "manual_seed", lambda seed: seeds.update({current_gpu[-1]: seed})
    )
    devices.seed_torch(7, torch.device(name))
    assert seeds == {expected_index: 7}


def test_bfloat16_support_is_read_from_the_selected_gpu(current_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: current_gpu[-1] == 1)
    assert devices.has_fast_bfloat16(torch.device("cuda:1"))
    assert not devices.has_fast_bfloat16(torch.device("cuda:0"))
