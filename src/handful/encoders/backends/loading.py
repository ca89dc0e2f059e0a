"""Selection of the fastest inference backend for a pretrained backbone and a device.

torch is imported only for a GPU, or to trace a timm model that has no built-in spec. The graph
builders are imported only if the graph is not cached.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handful.encoders.backends.base import InferenceBackend
from handful.encoders.backends.onnx import OnnxBackend, get_graph_path, open_cached_graph
from handful.encoders.directories import compute_directory_digest, is_directory_name
from handful.registry import BACKEND_FUNCTIONS
from handful.utils.extras import has_extra, require_research
from handful.utils.hardware import has_cuda_driver

if TYPE_CHECKING:
    from handful.encoders.backends.graph_builder import FloatModel


def open_backend(name: str, device: str = "auto", precision: str = "auto") -> InferenceBackend:
    """Return the backend for `name`. The most recently used backends are cached.

    Args:
        name: A built-in backbone, a timm model, or the absolute path of a weights directory.
    """
    backbone_id = compute_directory_digest(Path(name)) if is_directory_name(name) else name
    return _open_cached_backend(name, device, precision, get_graph_path(backbone_id, precision))


def selects_gpu(device: str) -> bool:
    """Return whether `device` resolves to a GPU. Without torch, `auto` resolves to the CPU."""
    if device == "cpu":
        return False
    if device == "auto" and not (has_cuda_driver() and has_extra("research")):
        return False
    return _select_torch_device(device).type != "cpu"


def open_or_build_graph(
    path: Path, load_model: Callable[[], "FloatModel"], precision: str
) -> OnnxBackend:
    """Open the graph cached at `path`, building it from `load_model()` if it is not usable."""
    if backend := open_cached_graph(path):
        return backend
    return BACKEND_FUNCTIONS["build-onnx-backend"].load()(load_model(), precision, path)


@lru_cache(maxsize=4)  # Enough for all backbones of one encoder.
def _open_cached_backend(
    name: str, device: str, precision: str, graph_path: Path
) -> InferenceBackend:
    if selects_gpu(device):
        model = BACKEND_FUNCTIONS["load-timm-model"].load()(name)
        return model.build_encoder(_select_torch_device(device))
    return open_or_build_graph(graph_path, partial(_load_float_model, name), precision)


def _load_float_model(name: str) -> "FloatModel":
    return BACKEND_FUNCTIONS["load-float-model"].load()(name)


def _select_torch_device(device: str) -> Any:
    require_research(f"The device '{device}'")
    return BACKEND_FUNCTIONS["select-torch-device"].load()(device)
