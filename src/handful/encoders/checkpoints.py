"""Reading of safetensors checkpoints into numpy arrays with timm's parameter names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from handful.onnx.layers import WeightArrays
from handful.utils.errors import InputError


def has_supported_layout(path: Path) -> bool:
    """Return False for bfloat16, which numpy lacks, and for DINOv2's original parameter names."""
    with safe_open(path, "numpy") as checkpoint:
        names = checkpoint.keys()
        dtypes = {checkpoint.get_slice(name).get_dtype() for name in names}
    return "BF16" not in dtypes and "mask_token" not in names


def read_arrays(path: Path, prefix: str = "") -> WeightArrays:
    """Read the arrays whose names start with `prefix`, keyed by the rest of the name."""
    with safe_open(path, "numpy") as checkpoint:
        names = [name for name in checkpoint.keys() if name.startswith(prefix)]  # noqa: SIM118
    arrays = {}
    for name in names:
        # Reopened per array, because pages read from an open file stay resident next to their copy.
        with safe_open(path, "numpy") as checkpoint:
            arrays[name.removeprefix(prefix)] = checkpoint.get_tensor(name)
    return arrays


def read_table_rows(path: Path, name: str, rows: NDArray[np.int64]) -> NDArray[np.float32]:
    """Return `rows` of the array `name`, without reading its other rows."""
    unique_rows, inverse = np.unique(rows, return_inverse=True)
    with safe_open(path, "numpy") as checkpoint:
        table = checkpoint.get_slice(name)
        values = np.concatenate(
            [table[row : row + 1] for row in unique_rows.tolist()], dtype=np.float32
        )
    return values[inverse.reshape(rows.shape)]


@contextmanager
def wrap_weight_errors(path: Path, name: str) -> Iterator[None]:
    """Convert errors from loading `path` as the weights of model `name` to an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (SafetensorError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path.resolve()} is damaged or does not hold the weights of {name}. "
            "Replace it, or delete it if it was downloaded, so that it is downloaded again."
        ) from error


_SIGLIP_TO_TIMM_NAMES = {
    "embeddings.patch_embedding": "patch_embed.proj",
    "post_layernorm": "norm",
    "encoder.layers": "blocks",
    "layer_norm": "norm",
    "self_attn.out_proj": "attn.proj",
    "head.attention.out_proj": "attn_pool.proj",
    "head.layernorm": "attn_pool.norm",
    "head.mlp": "attn_pool.mlp",
    "head.probe": "attn_pool.latent",
}


def read_siglip_arrays(path: Path) -> WeightArrays:
    """Read SigLIP's image tower, converting the transformers library's names to timm's."""
    arrays = {}
    for name, array in read_arrays(path, "vision_model.").items():
        for source_name, timm_name in _SIGLIP_TO_TIMM_NAMES.items():
            name = name.replace(source_name, timm_name)
        arrays[name] = array
    arrays["pos_embed"] = arrays.pop("embeddings.position_embedding.weight")[None]
    blocks = [name.removesuffix(".norm1.bias") for name in arrays if name.endswith(".norm1.bias")]
    for parameter in ("weight", "bias"):
        for block in blocks:
            projections = [
                arrays.pop(f"{block}.self_attn.{letter}_proj.{parameter}") for letter in "qkv"
            ]
            arrays[f"{block}.attn.qkv.{parameter}"] = np.concatenate(projections)
        packed = arrays.pop(f"head.attention.in_proj_{parameter}")
        query, key_value = np.split(packed, [len(packed) // 3])
        arrays[f"attn_pool.q.{parameter}"] = query
        arrays[f"attn_pool.kv.{parameter}"] = key_value
    return arrays
