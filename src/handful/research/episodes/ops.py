"""Tensor operations used by several methods, batched over episodes.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

from collections.abc import Iterable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from handful.research.episodes.episode import LabelledBatch, Support

# Up to this class count, a matrix product with one-hot labels is the fastest way to sum by class.
_MAX_WAYS_FOR_MATMUL = 256
_ROWS_PER_SEARCH = 512


def encode_one_hot(labels: Tensor, ways: int, reference: Tensor) -> Tensor:
    """Convert `labels` [E, S] to one-hot vectors [E, S, N] with the dtype of `reference`."""
    return (labels.unsqueeze(-1) == torch.arange(ways, device=labels.device)).to(reference.dtype)


def compute_class_sums(x: Tensor, labels: Tensor, ways: int) -> Tensor:
    """Sum the rows of `x` [E, S, D] by class: [E, N, D]."""
    if ways <= _MAX_WAYS_FOR_MATMUL:
        return encode_one_hot(labels, ways, x).mT @ x
    sums = x.new_zeros(len(x), ways, x.shape[2])
    return sums.scatter_add(1, labels.unsqueeze(2).expand_as(x), x)


def count_class_rows(labels: Tensor, ways: int) -> Tensor:
    """Count the occurrences of each class in `labels` [E, S]: [E, N]."""
    return labels.new_zeros(len(labels), ways).scatter_add_(1, labels, torch.ones_like(labels))


def compute_class_means(x: Tensor, labels: Tensor, ways: int) -> Tensor:
    """Average the rows of `x` [E, S, D] by class: [E, N, D]."""
    return compute_class_sums(x, labels, ways) / count_class_rows(labels, ways).unsqueeze(2)


def compute_weighted_class_sums(x: Tensor, weights: Tensor, labels: Tensor, ways: int) -> Tensor:
    """Sum the rows of `x` [E, S, D] times `weights` [E, S] by class, in one pass on a CPU."""
    if not x.is_cpu:
        return compute_class_sums(x * weights.unsqueeze(2), labels, ways)
    bags = (labels + torch.arange(0, len(x) * ways, ways).unsqueeze(1)).flatten()
    rows = torch.from_numpy(bags.numpy().argsort(kind="stable"))
    sizes = bags.bincount(minlength=len(x) * ways)
    offsets = sizes.cumsum(0) - sizes
    row_weights = weights.take(rows)
    sums = F.embedding_bag(
        rows, x.flatten(0, 1), offsets, mode="sum", per_sample_weights=row_weights
    )
    return sums.view(len(x), ways, -1)


def compute_dataset_class_means(batches: Iterable[LabelledBatch], reference: Tensor) -> Tensor:
    """Average all `batches` by class. The result is shaped like `reference` [class_count, D]."""
    sums = torch.zeros_like(reference)
    sizes = reference.new_zeros(len(reference))
    for batch in batches:
        sums.index_add_(0, batch.y, batch.x)
        sizes += batch.y.bincount(minlength=len(reference))
    return sums / sizes.clamp_min(1).unsqueeze(1)


def compute_squared_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1).square()


def compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Compute squared Euclidean distances [E, A, B] between `a` [E, A, D] and `b` [E, B, D]."""
    norms = compute_squared_norms(a).unsqueeze(-1) + compute_squared_norms(b).unsqueeze(-2)
    return torch.baddbmm(norms, a, b.mT, alpha=-2)


def compute_distance_logits(queries: Tensor, centres: Tensor, scale: float = 1.0) -> Tensor:
    """Compute logits [E, Q, N] as `-scale` times the squared distances to `centres` [E, N, D].

    The squared norm of each query is omitted, which leaves one matrix product. It is constant
    across centres, so it affects neither the softmax nor the argmax.
    """
    norms = compute_squared_norms(centres).unsqueeze(1)
    return torch.baddbmm(norms, queries, centres.mT, beta=-scale, alpha=2 * scale)


def compute_weighted_means(x: Tensor, weights: Tensor) -> Tensor:
    """Average the rows of `x` [E, S, D] with per-class `weights` [E, S, N]: [E, N, D]."""
    return weights.mT @ x / weights.sum(1).unsqueeze(2)


def compute_cosine_similarities(a: Tensor, b: Tensor) -> Tensor:
    """Compute cosine similarities [E, A, B] between `a` [E, A, D] and `b` [E, B, D]."""
    norms = torch.linalg.vector_norm(a, dim=2, keepdim=True).clamp_min(1e-12)
    return a @ F.normalize(b, dim=2).mT / norms


@torch.no_grad()
def find_nearest_rows(a: Tensor, b: Tensor, count: int) -> Tensor:
    """Return indices [E, A, count] of the rows of `b` nearest to each row of `a`, in chunks."""
    chunk_distances = (
        compute_squared_distances(chunk, b) for chunk in a.split(_ROWS_PER_SEARCH, 1)
    )
    return torch.cat(
        [distances.topk(count, largest=False).indices for distances in chunk_distances], 1
    )


def compute_rectified_prototypes(support: Support, queries: Tensor, sharpness: float) -> Tensor:
    """Compute BD-CSPN's prototypes [E, N, D] from the supports and the pseudo-labelled queries.

    The queries are first shifted to the support mean. Each row is weighted by the exponential of
    `sharpness` times its cosine similarity to the initial prototype.
    """
    prototypes = compute_class_means(support.x, support.y, support.ways)
    rows = torch.cat([support.x, queries + (support.x.mean(1, True) - queries.mean(1, True))], 1)
    similarities = compute_cosine_similarities(rows, prototypes)
    labels = torch.cat([support.y, similarities[:, support.y.shape[1] :].max(2).indices], 1)
    weights = encode_one_hot(labels, support.ways, rows) * (sharpness * (similarities - 1)).exp()
    return compute_weighted_means(rows, weights)


def compute_safe_sqrt(squares: Tensor) -> Tensor:
    """Compute the square root, clamped so that the gradient at zero is finite."""
    return squares.clamp_min(1e-12).sqrt()


@cache
def get_fixed_permutation(count: int, device: torch.device) -> Tensor:
    """Return a constant permutation, for methods that must not receive supports sorted by class."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(device)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Gather the row indices `rows` [E, m] from each episode of `x` [E, n, ...]: [E, m, ...]."""
    offsets = torch.arange(len(x), device=x.device).unsqueeze(1) * x.shape[1]
    return x.flatten(0, 1).index_select(0, (rows + offsets).flatten()).unflatten(0, rows.shape)
