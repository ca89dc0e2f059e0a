"""Lookup of a model's weights: on disk first, then on the Hugging Face Hub."""

from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from handful.encoders.hub import download_hub_file, explain_download_errors
from handful.utils import cache
from handful.utils.storage import compute_file_digest

# The `.bin` file of a repository is a pickle, and is never loaded.
WEIGHTS_FILE = "model.safetensors"


class PinnedWeights(NamedTuple):
    """A commit of a repository, and the SHA-256 of its `WEIGHTS_FILE`."""

    revision: str
    sha256: str


# A saved model records its weights' digest, so an entry must never change.
PINNED_WEIGHTS = {
    "timm/mobilenetv3_small_100.lamb_in1k": PinnedWeights(
        "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
        "46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697",
    ),
    "timm/vit_small_patch14_dinov2.lvd142m": PinnedWeights(
        "4610ca143709d58a633b6397a74412c2c3842454",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    ),
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": PinnedWeights(
        "c04b5193082a8d5b0c4856c7937384a48136c5de",
        "dca70548ecd7b03ffba6172c4db403014511b5ee6073f9fca72ba9e6e602a25d",
    ),
    "timm/vit_base_patch14_dinov2.lvd142m": PinnedWeights(
        "4685c99dabffe5affac90bd99dbffd25801ae58d",
        "55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
    ),
    "timm/vit_base_patch14_reg4_dinov2.lvd142m": PinnedWeights(
        "3b06466a5548c52b8b98822e1390987695fcbf82",
        "c24ecfb4a1d8ca79193f6b9efcffc461872a09ddac43a0931357e4802931a006",
    ),
    "timm/vit_large_patch14_dinov2.lvd142m": PinnedWeights(
        "4741e1cafbf45415e77074bb0cb42dba76c8684a",
        "0424a5d1b515278cba3c6640ccbeaacc41de59d3a93df0dd5e494285eea2b355",
    ),
    "timm/vit_large_patch14_reg4_dinov2.lvd142m": PinnedWeights(
        "f3c408e77602bb412aa65fb03dfa0d5f95cb3832",
        "c893d72294d4c327e631ff92f428dbc14c4f93cb5581b6c5f9d89bb5d17def27",
    ),
}


def find_weights(name: str, repository: str) -> Path:
    """Return the weights path of model `name`, downloading from `repository` if necessary."""
    manual_path = get_manual_weights_path(name)
    if manual_path.is_file():
        return manual_path
    revision, sha256 = PINNED_WEIGHTS.get(repository, ("main", None))
    if cached_path := find_cached_file(repository, WEIGHTS_FILE, revision):
        return cached_path
    # Another commit may hold the same file.
    cached_path = find_cached_file(repository, WEIGHTS_FILE, "main")
    if cached_path and compute_file_digest(cached_path) == sha256:
        return cached_path
    with explain_download_errors(name, build_public_url(repository, revision), manual_path):
        description = f"the weights of {name}"
        return download_hub_file(repository, WEIGHTS_FILE, revision, description, sha256)


def find_cached_file(repository: str, file_name: str, revision: str) -> Path | None:
    """Return the file's path in the Hugging Face cache, or None if it is not there."""
    path = huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def get_manual_weights_path(name: str) -> Path:
    """Return the path at which a user can save the weights of `name`, for offline use."""
    return cache.get_cache_root() / "weights" / f"{name}.safetensors"


def build_public_url(repository: str, revision: str, file_name: str = WEIGHTS_FILE) -> str:
    return f"https://huggingface.co/{repository}/resolve/{revision}/{file_name}"
