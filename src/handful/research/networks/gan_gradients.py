"""The gradients of both GAN losses from one backward pass through the discriminator.

Both losses depend on a fake only through its score. If that score is independent of the other
fakes, the two gradients with respect to the fake's pixels differ by one factor: the ratio of the
losses' derivatives with respect to the score.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from handful.research.episodes.modes import disable_autocast

# Added to the discriminator loss's derivatives, which are divisors and vanish for an obvious fake.
_EPSILON = 1e-15


def precompute_gan_gradients(
    main: Tensor,
    adversarial: Tensor,
    weights: Sequence[Tensor],
    fakes: Sequence[Tensor],
    scores: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """Return the losses `main` and `adversarial` with their gradients precomputed.

    Args:
        main: The discriminator's loss, differentiated with respect to `weights`.
        adversarial: The generator's loss, differentiated with respect to `fakes`.
        weights: The discriminator's parameters.
        fakes: Batches [E, n, ...] of generated inputs.
        scores: The discriminator's scores [E, n, 1] for each batch of `fakes`.
    """
    weights = [tensor for tensor in weights if tensor.requires_grad]
    if not (weights and all(tensor.requires_grad for tensor in fakes) and main.requires_grad):
        return main, adversarial
    with disable_autocast(main):
        main_slopes = torch.autograd.grad(main, scores, retain_graph=True)
        adversarial_slopes = torch.autograd.grad(adversarial, scores, retain_graph=True)
        grad_outputs = [
            torch.ones_like(main),
            *(torch.full_like(tensor, _EPSILON) for tensor in scores),
        ]
        gradients = torch.autograd.grad(
            [main, *scores], [*fakes, *weights], grad_outputs, allow_unused=True
        )
        fake_gradients = [
            (gradient.flatten(2) * (adversarial_slope / (main_slope + _EPSILON))).view_as(gradient)
            for gradient, main_slope, adversarial_slope in zip(
                gradients[: len(fakes)], main_slopes, adversarial_slopes, strict=True
            )
        ]
    return (
        _PrecomputedGradients.apply(main.detach(), gradients[len(fakes) :], *weights),
        _PrecomputedGradients.apply(adversarial.detach(), fake_gradients, *fakes),
    )


class _PrecomputedGradients(torch.autograd.Function):
    """Returns `value`, with precomputed `gradients` with respect to the remaining inputs."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: Sequence[Any], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if tensor is None else tensor * scale for tensor in ctx.gradients)
