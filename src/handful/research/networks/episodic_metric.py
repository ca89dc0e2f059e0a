"""TEAM's episodic-wise adaptive metric (Qiao et al., 2019), in closed form.

With A and C the mean outer products of the must-link and cannot-link differences, and Sigma
the covariance of the episode's points:

    Y = I + gamma * A - gamma * lambda * C        M = Y^-1 + alpha * Sigma

Each of A, C and Sigma is stored as a low-rank factor F, where F^T F equals the matrix. The Woodbury
identity then solves in the row space of F, so no D x D matrix is formed unless the episode has
more rows than features.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from handful.research.episodes.episode import Support
from handful.research.episodes.ops import (
    compute_class_means,
    compute_squared_distances,
    encode_one_hot,
    find_nearest_rows,
    take_rows,
)
from handful.utils.errors import require

# The positive-definiteness guard ensures Y >= GUARD_MARGIN * (I + gamma * A).
GUARD_MARGIN = 0.1


@dataclass(frozen=True)
class EpisodicMetric:
    """The Mahalanobis metric M of an episode. The defaults are the paper's hyperparameters.

    Args:
        neighbours: Number of nearest queries that each support is linked to.
        alpha: The weight of the covariance.
        gamma: The weight of the pairwise constraints.
        repulsion: The paper's lambda, the weight of cannot-links against must-links.
    """

    neighbours: int = 3
    alpha: float = 2.0
    gamma: float = 0.2
    repulsion: float = 0.01

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(value >= 0, f"{name} must not be negative, got {value}.")

    def compute_squared_distances(
        self, support: Support, queries: Tensor, anchors: Tensor, bank: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the squared distances [E, Q, A] under M from `queries` to `anchors` [E, A, D].

        Also returns a mask [E] of the episodes in which lambda was reduced. `support.pool` is added
        to the queries as neighbours and in the covariance. `bank` [B, D] holds the training
        classes' prototypes, which form cannot-links with those of the episode.
        """
        point_sets = [
            point_set for point_set in (support.x, queries, support.pool) if point_set is not None
        ]
        points = torch.cat(point_sets, 1)
        centre = points.mean(1, keepdim=True)
        points = points - centre
        examples, unlabelled = points.tensor_split([support.x.shape[1]], 1)
        queries = unlabelled[:, : queries.shape[1]]
        anchors = anchors - centre
        prototypes = compute_class_means(examples, support.y, support.ways)

        # With P = (I + gamma * A)^-1, R the factor of C and w = gamma * lambda:
        # Y^-1 = P + P R^T (I / w - R P R^T)^-1 R P
        must_link_factor = self._build_must_link_factor(support, examples, prototypes, unlabelled)
        cannot_link_factor = _build_cannot_link_factor(prototypes + centre, bank)
        distances, preconditioned = _apply_inverse(
            must_link_factor, queries, anchors, cannot_link_factor
        )
        inverse_factor, guarded = self._factorise_guarded_inverse(
            cannot_link_factor @ preconditioned.mT
        )
        correction = inverse_factor @ preconditioned
        distances = distances + _compute_factored_distances(correction, queries, anchors)
        covariance_distances = _compute_factored_distances(points, queries, anchors) / max(
            points.shape[1] - 1, 1
        )
        return distances + self.alpha * covariance_distances, guarded

    def _build_must_link_factor(
        self, support: Support, examples: Tensor, prototypes: Tensor, queries: Tensor
    ) -> Tensor:
        """Return a factor of gamma * A."""
        members = encode_one_hot(support.y, support.ways, examples)
        sizes = members.sum(1, keepdim=True)
        # The pairs within a class of K sum to K times its scatter; links to its prototype add 1.
        within = (examples - members @ prototypes) * (members @ sizes.mT + 1).sqrt()
        neighbours = min(self.neighbours, queries.shape[1])
        nearest = take_rows(queries, find_nearest_rows(examples, queries, neighbours).flatten(1))
        across = examples.repeat_interleave(neighbours, 1) - nearest
        pair_count = (sizes * (sizes - 1) / 2).sum(2, keepdim=True)
        link_count = pair_count + examples.shape[1] * (1 + neighbours)
        return torch.cat([within, across], 1) * (self.gamma / link_count).sqrt()

    def _factorise_guarded_inverse(self, overlap: Tensor) -> tuple[Tensor, Tensor]:
        """Return a factor of (I / w - overlap)^-1, and a mask [E] of where w was reduced.

        w is reduced where Y would otherwise not be positive definite.
        """
        limit = (1 - GUARD_MARGIN) / _compute_largest_eigenvalue(overlap).clamp_min(1e-30)
        requested_weight = self.gamma * self.repulsion
        weight = limit.clamp_max(requested_weight)[:, None, None]
        identity = _create_identity(overlap)
        return _solve_cholesky_factor(
            identity - weight * overlap, identity * weight.sqrt()
        ), limit < requested_weight


@torch.no_grad()  # Repeated eigenvalues have no gradient.
def _compute_largest_eigenvalue(
    matrix: Tensor,
) -> Tensor:
    """Return the largest eigenvalue [E] of each positive semi-definite matrix."""
    if matrix.is_cpu:
        return torch.linalg.eigvalsh(matrix.nan_to_num(0, 0, 0))[:, -1]
    # On an accelerator `eigvalsh` synchronises with the host, so use repeated squaring instead. The
    # 1,024th power is accurate to 0.04%.
    power = matrix
    for _ in range(10):
        power = F.normalize(power, dim=(1, 2))
        power = power @ power
    return (power * matrix).sum((1, 2)) / power.diagonal(0, 1, 2).sum(1).clamp_min(1e-30)


def _build_cannot_link_factor(prototypes: Tensor, bank: Tensor | None) -> Tensor:
    """Return a factor of C. The pairs among N points sum to N times their scatter matrix."""
    ways = prototypes.shape[1]
    bank_size = 0 if bank is None else len(bank)
    mean = prototypes.mean(1, keepdim=True)
    rows = [(prototypes - mean) * (ways + bank_size) ** 0.5]
    if bank is not None:
        # Pairs across two sets sum to both scatter matrices plus the difference of the means.
        scatter = bank - bank.mean(0)
        if bank_size > bank.shape[1]:
            scatter = torch.linalg.qr(scatter, mode="r").R  # The same F^T F in fewer rows.
        rows.append((scatter * ways**0.5).expand(len(prototypes), -1, -1))
        rows.append((mean - bank.mean(0)) * (ways * bank_size) ** 0.5)
    return torch.cat(rows, 1) / max(ways * (ways - 1) / 2 + ways * bank_size, 1) ** 0.5


def _apply_inverse(
    factor: Tensor, queries: Tensor, anchors: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the squared distances under P = (I + F^T F)^-1, and `rows` @ P."""
    if factor.shape[1] < factor.shape[2]:
        gram = factor @ factor.mT
        # P = I - correction^T correction
        correction = (
            _solve_cholesky_factor(_create_identity(gram) + gram, _create_identity(gram)) @ factor
        )
        euclidean = compute_squared_distances(queries, anchors)
        distances = euclidean - _compute_factored_distances(correction, queries, anchors)
        return distances, rows - rows @ correction.mT @ correction
    scatter = factor.mT @ factor
    root = _solve_cholesky_factor(
        _create_identity(scatter) + scatter, _create_identity(scatter)
    )  # P = root^T root
    return _compute_factored_distances(root, queries, anchors), rows @ root.mT @ root


def _compute_factored_distances(factor: Tensor, queries: Tensor, anchors: Tensor) -> Tensor:
    """Return the squared distances under F^T F, computed in the smaller dimension of `factor`."""
    if factor.shape[1] <= factor.shape[2]:
        return compute_squared_distances(queries @ factor.mT, anchors @ factor.mT)
    metric = factor.mT @ factor
    mapped = queries @ metric
    query_norms = (mapped * queries).sum(2, keepdim=True)
    anchor_norms = (anchors @ metric * anchors).sum(2).unsqueeze(1)
    return query_norms + anchor_norms - 2 * mapped @ anchors.mT


def _solve_cholesky_factor(matrix: Tensor, right: Tensor) -> Tensor:
    """Return L^-1 @ `right`, where L is the Cholesky factor of `matrix`."""
    # Overflowed features give NaN here rather than an exception, and training reports that.
    lower = torch.linalg.cholesky_ex(matrix).L
    return torch.linalg.solve_triangular(lower, right, upper=False)


def _create_identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
