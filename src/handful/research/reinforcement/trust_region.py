"""One step of trust region policy optimisation (Schulman et al., 2015)."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_DAMPING = 1e-5
_CONJUGATE_GRADIENT_STEPS = 10
_MAX_BACKTRACKS = 15
_BACKTRACK_FACTOR = 0.8
_HESSIAN_DATA_FRACTION = 0.2


def compute_trust_region_step(
    compute_loss_and_kl: Callable[[Tensor, float], tuple[Tensor, Tensor]],
    initial_weights: Tensor,
    max_kl: float,
) -> Tensor:
    """Return weights [P] with a lower loss, or `initial_weights` if the line search fails.

    Args:
        compute_loss_and_kl: Maps weights and the fraction of the data to use to the loss and the KL
            divergence from the policy at `initial_weights`.
        max_kl: Upper bound on that divergence.
    """
    # Imported late for start-up time: every recipe imports this module.
    from scipy.sparse.linalg import LinearOperator, cg

    initial_weights = initial_weights.detach().requires_grad_()
    loss = compute_loss_and_kl(initial_weights, 1)[0]
    [gradient] = torch.autograd.grad(loss, initial_weights)
    [kl_gradient] = torch.autograd.grad(
        compute_loss_and_kl(initial_weights, _HESSIAN_DATA_FRACTION)[1],
        initial_weights,
        create_graph=True,
    )

    def multiply_by_hessian(vector: NDArray[np.float64]) -> NDArray[np.float64]:
        tangent = torch.from_numpy(vector).to(initial_weights)
        [product] = torch.autograd.grad(kl_gradient, initial_weights, tangent, retain_graph=True)
        return product.cpu().double().numpy() + _DAMPING * vector

    hessian = LinearOperator((len(initial_weights),) * 2, multiply_by_hessian, dtype=np.float64)
    direction, _ = cg(hessian, gradient.cpu().double().numpy(), maxiter=_CONJUGATE_GRADIENT_STEPS)
    step_size = np.sqrt(2 * max_kl / max(direction @ multiply_by_hessian(direction), 1e-12))
    step = torch.from_numpy(step_size * direction).to(initial_weights)
    with torch.no_grad():
        for backtrack_count in range(_MAX_BACKTRACKS):
            candidate = initial_weights - _BACKTRACK_FACTOR**backtrack_count * step
            new_loss, divergence = compute_loss_and_kl(candidate, 1)
            if new_loss < loss and divergence <= max_kl:
                return candidate
    return initial_weights.detach()
