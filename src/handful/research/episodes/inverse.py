"""Differentiable inversion of small positive definite matrices."""

from typing import Any

import torch
from torch import Tensor


def invert_positive_definite(matrices: Tensor) -> Tensor:
    """Invert `matrices` [..., n, n]. Unlike `torch.linalg.inv`, this needs no device sync."""
    return _Inverse.apply(matrices)


def add_identity(matrices: Tensor, scale: Tensor | float) -> Tensor:
    """Return `matrices` [..., n, n] plus `scale` times the identity matrix."""
    size = matrices.shape[-1]
    return matrices + scale * torch.eye(size, dtype=matrices.dtype, device=matrices.device)


class _Inverse(torch.autograd.Function):
    """Cholesky inverse whose backward pass is two matrix products instead of several solves."""

    @staticmethod
    def forward(context: Any, matrices: Tensor) -> Tensor:
        lower = torch.linalg.cholesky_ex(matrices).L
        identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
        lower_inverse = torch.linalg.solve_triangular(lower, identity.expand_as(lower), upper=False)
        inverse = lower_inverse.mT @ lower_inverse
        context.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        [inverse] = context.saved_tensors
        return -(inverse @ gradient @ inverse)
