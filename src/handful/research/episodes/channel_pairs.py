"""Second-order descriptors: a feature map is represented by a matrix over its channel pairs.

Shapes: E episodes, n images, S support rows, Q queries, N classes, C channels.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from handful.research.episodes.episode import Support
from handful.research.episodes.ops import encode_one_hot

# Converts feature maps [n, C, H, W] to matrices [n, C, C].
type Descriptor = Callable[[Tensor], Tensor]

# With many channels a matrix is much larger than its feature map, so they are computed in chunks.
_MAX_ENTRIES_PER_CHUNK = 30_000_000


def compute_class_matrices(descriptor: Descriptor, support: Support) -> Tensor:
    """Compute the mean descriptor matrix of each class [E, N, C, C]."""
    labels = encode_one_hot(support.y, support.ways, support.x)
    weights = (labels / labels.sum(1, keepdim=True)).mT
    chunk_size = _get_chunk_size(support.x)
    chunks = zip(weights.split(chunk_size, 2), support.x.split(chunk_size, 1), strict=True)
    sums = (
        chunk_weights @ _compute_flat_matrices(descriptor, maps) for chunk_weights, maps in chunks
    )
    means = sum(sums, next(sums))
    return means.unflatten(2, (round(means.shape[2] ** 0.5), -1))


def compute_matrix_products(
    descriptor: Descriptor, queries: Tensor, class_descriptors: Tensor
) -> Tensor:
    """Compute inner products [E, Q, N] of query matrices with `class_descriptors` [E, N, C, C]."""
    # An exported graph has a dynamic query count, so it cannot be split into chunks.
    is_exporting = torch.compiler.is_exporting()
    chunks = [queries] if is_exporting else queries.split(_get_chunk_size(queries), 1)
    return torch.cat(
        [
            _compute_flat_matrices(descriptor, maps) @ class_descriptors.flatten(2).mT
            for maps in chunks
        ],
        1,
    )


def _compute_flat_matrices(descriptor: Descriptor, maps: Tensor) -> Tensor:
    """Convert feature maps [E, n, C, H, W] to flattened matrices [E, n, C * C]."""
    return descriptor(maps.flatten(0, 1)).flatten(1).unflatten(0, maps.shape[:2])


def _get_chunk_size(maps: Tensor) -> int:
    return max(1, _MAX_ENTRIES_PER_CHUNK // (maps.shape[0] * maps.shape[2] ** 2))
