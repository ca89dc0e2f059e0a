"""Descriptions of the hardware and library versions behind a measurement."""

from importlib.metadata import version

import torch

from handful.research.episodes.devices import choose_device, has_fast_bfloat16


def describe_hardware(device):
    resolved_device = choose_device(device)
    if resolved_device.type == "cuda":
        return torch.cuda.get_device_name(resolved_device)
    name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    threads = torch.get_num_threads()
    return f"{name}, {threads} {'cores' if threads > 1 else 'core'}"


def describe_machine(device):
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "onnxruntime", "numpy"))
    bfloat16_support = "with" if has_fast_bfloat16(choose_device(device)) else "without"
    return f"Measured on {describe_hardware(device)}, {bfloat16_support} bfloat16; {libraries}."
