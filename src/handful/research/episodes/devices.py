"""Selection of a torch device, its supported precision and its random state."""

import logging
import re
from contextlib import AbstractContextManager
from dataclasses import is_dataclass, replace
from functools import cache
from typing import cast

import torch

from handful.utils.errors import SettingError, require
from handful.utils.hardware import check_device_name

logger = logging.getLogger(__name__)


def choose_device(name: str = "auto") -> torch.device:
    """Return the torch device `name`. `auto` selects the first usable CUDA GPU, or else the CPU."""
    check_device_name(name)
    device = torch.device(_detect_device() if name == "auto" else name)
    require(
        (device.index or 0) < torch.get_device_module(device).device_count(),
        f"The device '{name}' is not available to torch on this machine. Use `device=cpu`.",
    )
    if device.type == "cuda" and not _has_kernels(device):
        raise SettingError(f"{_describe_missing_kernels(device)} Or use `device=cpu`.")
    return device


@cache
def _detect_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    if _has_kernels(torch.device("cuda")):
        return "cuda"
    logger.warning("Using the CPU. %s", _describe_missing_kernels(torch.device("cuda")))
    return "cpu"


def _has_kernels(gpu: torch.device) -> bool:
    """Return whether this torch build has kernels for the compute capability of `gpu`.

    Launching a test kernel would allocate memory on `gpu` in every process of a distributed run.
    Machine code (`sm_86`) runs on later GPUs of the same major version, and PTX (`compute_86`) on
    all later GPUs.
    """
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # AMD architectures use a different naming scheme.
        return True
    capability = torch.cuda.get_device_capability(gpu)
    return any(
        (int(major), int(minor)) <= capability
        and (code_type == "compute" or int(major) == capability[0])
        for code_type, major, minor in architectures
    )


def _describe_missing_kernels(gpu: torch.device) -> str:
    return (
        f"torch {torch.__version__} was not built for this GPU, {torch.cuda.get_device_name(gpu)}. "
        "Install a compatible build from https://pytorch.org/get-started/locally/."
    )


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def fork_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Return a context manager that restores the RNG state of the CPU and `device` on exit."""
    return torch.random.fork_rng(
        [] if device.type == "cpu" else [device],
        device_type="cuda" if device.type == "cpu" else device.type,
    )


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators of the CPU and of `device`. `torch.manual_seed` is too slow per step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):  # `manual_seed` applies to the current GPU.
            torch.cuda.manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def move_to_device[Batch](batch: Batch, device: torch.device, copy: bool = False) -> Batch:
    """Move a tensor, or all tensors of a nested dataclass, to `device`."""
    if isinstance(batch, torch.Tensor):
        return cast(Batch, batch.to(device, copy=copy))
    if is_dataclass(batch) and not isinstance(batch, type):
        fields = {name: move_to_device(value, device, copy) for name, value in vars(batch).items()}
        return replace(batch, **fields)
    return batch
