"""Timing of processes and calls. Measuring peak memory requires Linux or macOS."""

import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from handful.research.episodes.devices import has_fast_bfloat16

# A child's peak memory starts at its parent's size, so a small launcher process starts it.
_LAUNCHER = (
    "import resource, subprocess, sys, time; start = time.perf_counter();"
    "subprocess.run(sys.argv[1:], check=True);"
    "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
# A CUDA graph is captured in the fourth step.
_WARM_UP_STEPS = 4


@dataclass(frozen=True)
class BenchmarkContext:
    """The directories, device and options shared by all speed tables."""

    data_directory: Path
    work_directory: Path
    device: str
    quick: bool
    field_datasets: tuple[str, ...] = ()

    def scale_count(self, full_count, min_count=2):
        """Return `full_count`, or in quick mode a hundredth of it but at least `min_count`."""
        return max(min_count, full_count // 100) if self.quick else full_count


class ProcessMeasurement(NamedTuple):
    seconds: float
    megabytes: float
    stdout: str


def time_process(*arguments):
    """Run Python with `arguments`; return its wall-clock time, peak memory and output."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    completed = subprocess.run(command, capture_output=True, text=True)
    if completed.returncode:
        raise RuntimeError(completed.stderr)
    stdout, _, last_line = completed.stdout.rstrip().rpartition("\n")
    seconds, peak = map(float, last_line.split())
    return ProcessMeasurement(
        seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6, stdout
    )


def time_handful(context, *arguments):
    return time_process("-m", "handful", *arguments, "--device", context.device)


def measure_median(measure, time_budget=2.0, max_repeats=5):
    """Return the median of up to `max_repeats` calls of `measure` within `time_budget` seconds."""
    measurements = []
    start_time = time.perf_counter()
    while not measurements or (
        len(measurements) < max_repeats and time.perf_counter() - start_time < time_budget
    ):
        measurements.append(measure())
    return statistics.median_low(measurements)


def time_call(function):
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def measure_seconds(function, time_budget=1.0):
    """Return the median duration of `function` in seconds, after one warm-up call."""
    function()
    return measure_median(lambda: time_call(function)[0], time_budget)


def measure_step_seconds(train, seconds):
    """Return the median step duration of `train(stop=...)`, over `seconds` after the warm-up."""
    timestamps = []

    def should_stop():
        timestamps.append(time.perf_counter())
        return (
            len(timestamps) > _WARM_UP_STEPS + 2
            and timestamps[-1] - timestamps[_WARM_UP_STEPS] > seconds
        )

    train(stop=should_stop)
    return statistics.median(np.diff(timestamps[_WARM_UP_STEPS:]))


@cache
def measure_peak_flops(device, use_bfloat16):
    """Return the higher FLOPS of a large matrix product and a large convolution in torch."""
    use_bfloat16 = use_bfloat16 and has_fast_bfloat16(torch.device(device))
    tensor_options = {"device": device, "dtype": torch.bfloat16 if use_bfloat16 else torch.float32}
    square = torch.randn(2048, 2048, **tensor_options)
    filters = torch.randn(256, 256, 3, 3, **tensor_options)
    maps = torch.randn(32, 16, 16, 256, **tensor_options).permute(0, 3, 1, 2)
    product = measure_seconds(lambda: (square @ square)[0, 0].item())
    convolution = measure_seconds(lambda: torch.conv2d(maps, filters, padding=1)[0, 0, 0, 0].item())
    return max(2 * 2048**3 / product, 2 * 9 * 256 * maps.numel() / convolution)


def format_ratio(ratio):
    return f"{ratio:.{0 if ratio >= 10 else 1}f}x"


def format_number(value):
    """Format `value` with about three significant digits."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
