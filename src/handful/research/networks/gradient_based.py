"""Base class of the gradient-based meta-learners, which adapt a network's weights to each task.

Shapes: E episodes, S support rows, Q queries, N classes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.heads.solvers.ridge import compute_balancing_weights
from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.episodes.modes import disable_autocast
from handful.research.episodes.ops import encode_one_hot
from handful.research.networks.inner_loop import Statistics, TaskWeights, run_tasks

# An additional inner loss [E], computed from the support outputs and a function that scores other
# inputs with the current weights.
type ExtraLoss = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]

_MAX_STATISTICS_ROWS = 32


class AdaptedState(NamedTuple):
    """The weights of each task, and the support statistics that normalise its queries, if any."""

    weights: TaskWeights
    statistics: Statistics | None


def compute_row_losses(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return losses [E, n]: cross-entropy for labels, squared error for real-valued targets."""
    if targets.is_floating_point():
        return (outputs - targets.view_as(outputs)).square().flatten(2).mean(2)
    return F.cross_entropy(outputs.mT, targets, reduction="none")


def compute_support_weights(support: Support) -> Tensor:
    """Return class-balancing weights [E, S] of the support rows; all 1 for equal class sizes."""
    if support.y.is_floating_point():
        return support.y.new_ones(support.y.shape[:2])
    with disable_autocast(support.x):
        return compute_balancing_weights(encode_one_hot(support.y, support.ways, support.x))[..., 0]


class GradientBasedLearner(Learner[AdaptedState]):
    """`backbone`, followed by a linear layer from its features of `shape` to `ways` outputs.

    If `shape` is None, `backbone` is the whole network. Subclasses implement `adapt_weights`.
    """

    traits = Traits(needs_training=True, fixed_ways=True)

    def __init__(
        self, backbone: nn.Module, shape: tuple[int, ...] | None, ways: int, transductive: bool
    ) -> None:
        super().__init__(replace(self.traits, transductive=transductive))
        self.backbone = backbone
        self.classifier = nn.Linear(shape[0], ways) if shape else nn.Identity()
        self.ways = ways if shape else None

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.backbone(x))

    def get_initial_weights(self) -> dict[str, Tensor]:
        """Return the parameters that the inner loop adapts: those that are not frozen."""
        return {
            name: parameter
            for layer in ("backbone", "classifier")
            for name, parameter in self.get_submodule(layer).named_parameters(layer)
            if parameter.requires_grad
        }

    def adapt_weights(self, support: Support, extra_loss: ExtraLoss | None = None) -> TaskWeights:
        """Run the inner loop on `support` and return the weights of each task."""
        raise NotImplementedError

    def build_support_loss(
        self,
        support: Support,
        extra_loss: ExtraLoss | None = None,
        rows: Tensor | slice = slice(None),
    ) -> Callable[[TaskWeights], Tensor]:
        """Return a function from task weights to the losses [E] on the selected support `rows`."""
        x = support.x[:, rows]
        y = support.y[:, rows]
        support_weights = compute_support_weights(support)[:, rows]

        def compute_losses(weights: TaskWeights) -> Tensor:
            outputs, statistics = run_tasks(self, weights, x)
            if not y.is_floating_point():
                self.require_ways(support.ways, outputs.shape[2])
            total = (compute_row_losses(outputs, y) * support_weights).mean(1) * support.labelled
            if extra_loss is None:
                return total
            return total + extra_loss(
                outputs, partial(self.predict, AdaptedState(weights, statistics))
            )

        return compute_losses

    def adapt(self, support: Support, /, extra_loss: ExtraLoss | None = None) -> AdaptedState:
        self.update_running_statistics(support)
        weights = self.adapt_weights(support, extra_loss)
        if self.traits.transductive or not self._has_batch_norm():
            return AdaptedState(weights, None)
        return AdaptedState(weights, run_tasks(self, weights, support.x)[1])

    def predict(self, adapted: AdaptedState, queries: Tensor, /) -> Tensor:
        return run_tasks(self, adapted.weights, queries, adapted.statistics)[0]

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        outputs = self.predict(self.adapt(episode.support), episode.queries)
        return {"main": compute_row_losses(outputs, episode.targets).mean()}

    @torch.no_grad()
    def update_running_statistics(self, support: Support) -> None:
        """Update the backbone's batch normalisation buffers during training.

        No task reads them. They make the trained backbone usable as a frozen encoder.
        """
        if self.training and self._has_batch_norm():
            self.backbone(support.x.flatten(0, 1)[:_MAX_STATISTICS_ROWS])

    def _has_batch_norm(self) -> bool:
        return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in self.modules())
