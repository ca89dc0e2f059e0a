"""TADAM (Oreshkin, Rodriguez and Lacoste, NeurIPS 2018; arXiv:1805.10123).

Prototypical Networks with three additions:
- Metric scaling: the distance is multiplied by a constant.
- Task conditioning: a task embedding network maps the mean prototype to FiLM parameters for every
  convolution of the backbone, and all images are embedded again with them.
- Auxiliary co-training: classification of the training classes, on batches from `CoTraining`.

Departures from the authors' code, with `separate_updates` and `original`: supports and queries are
normalised together, and the auxiliary classifier sees all training images, not nine tenths.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

import math
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, LabelledBatch, Support
from handful.research.episodes.learner import Learner, Traits, compute_cross_entropy_loss
from handful.research.episodes.modes import disable_autocast, promote_to_float32
from handful.research.episodes.ops import (
    compute_class_means,
    compute_safe_sqrt,
    compute_squared_distances,
)
from handful.research.networks.modulated_norm import Film
from handful.research.networks.resnet12 import initialise_tadam_weights
from handful.utils.errors import require


class TadamState(NamedTuple):
    """The FiLM parameters and prototypes of a batch of tasks."""

    films: list[Film] | None
    prototypes: Tensor  # [E, N, D]


class Tadam(Learner[TadamState]):
    """TADAM on a `backbone` with output `shape` (D,), and `classes` auxiliary training classes.

    Args:
        distance: Unsquared Euclidean distance, or negative cosine similarity.
        scale: The paper's alpha; 1 disables metric scaling.
        learn_scale: Train the scale, starting from `scale`.
        conditioning: Use the task embedding network. Requires the `resnet12` backbone.
        penalty: The L2 coefficient of each layer's gamma0 and beta0.
        separate_updates: Apply the auxiliary loss in a separate update with separate momentum,
            before the episode's update, as the authors do. If False, the losses are summed.
        original: Use the authors' initialisation in the task embedding network, and apply the
            middle layer's swish after the residual sum instead of before it.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, ResNet12, Schedule, train
        >>> data = LabelledSet.from_arrays(torch.rand(10, 1, 28, 28), list(range(5)) * 2)
        >>> model = Tadam(ResNet12(1, width=4), (32,), classes=5)
        >>> train(model, EpisodeSampler(data, queries=1), Schedule(steps=2)).finished
        True
    """

    traits = Traits(needs_training=True, cotrains=True)
    switches = dict.fromkeys(["penalty", "original"], ("conditioning", True))

    def __init__(
        self,
        backbone: nn.Module,
        shape: tuple[int, ...],
        classes: int,
        *,
        distance: Literal["euclidean", "cosine"] = "euclidean",
        scale: float = 7.5,
        learn_scale: bool = False,
        conditioning: bool = True,
        penalty: float = 0.01,
        separate_updates: bool = False,
        original: bool = False,
    ) -> None:
        super().__init__()
        require(scale > 0, f"scale must be positive, got {scale}.")
        require(penalty >= 0, f"penalty must not be negative, got {penalty}.")
        widths = getattr(backbone, "film_widths", [])
        require(
            bool(widths) or not conditioning,
            "Task conditioning requires backbone.name=resnet12. Set that, or "
            "method.conditioning=false.",
        )
        self.backbone = backbone
        self.distance = distance
        self.penalty = penalty
        self.separate_updates = separate_updates
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)), requires_grad=learn_scale)
        self.conditioner = TaskEmbedding(shape[0], widths, original) if conditioning else None
        self.classifier = nn.Linear(shape[0], classes)

    def embed_images(self, images: Tensor, films: list[Film] | None = None) -> Tensor:
        """Return the features [E, n, D] of `images` [E, n, ...], with per-episode `films`."""
        flat_images = images.flatten(0, 1)
        features = self.backbone(flat_images, films) if films else self.backbone(flat_images)
        return promote_to_float32(features).unflatten(0, images.shape[:2])

    def compute_films(self, support: Support) -> list[Film] | None:
        """Return the FiLM parameters of every layer, or None without task conditioning."""
        if self.conditioner is None:
            return None
        features = self.embed_images(support.x)
        with disable_autocast(features):
            return self.conditioner(compute_class_means(features, support.y, support.ways).mean(1))

    def adapt(self, support: Support, /) -> TadamState:
        films = self.compute_films(support)
        return TadamState(
            films, compute_class_means(self.embed_images(support.x, films), support.y, support.ways)
        )

    def predict(self, task: TadamState, queries: Tensor, /) -> Tensor:
        return self.compute_logits(self.embed_images(queries, task.films), task.prototypes)

    def compute_logits(self, features: Tensor, prototypes: Tensor) -> Tensor:
        """Return scaled similarities [E, Q, N] of `features` [E, Q, D] to `prototypes`."""
        if self.distance == "cosine":
            similarities = F.normalize(features, dim=2) @ F.normalize(prototypes, dim=2).mT
        else:
            similarities = -compute_safe_sqrt(compute_squared_distances(features, prototypes))
        return self.log_scale.exp() * similarities

    def groups(self) -> dict[str, list[nn.Parameter]]:
        groups = super().groups()
        if self.separate_updates:
            parameters = [*self.backbone.parameters(), *self.classifier.parameters()]
            groups["auxiliary"] = [parameter for parameter in parameters if parameter.requires_grad]
        return groups

    def split_batch(self, episode: Episode, /) -> list[Episode | LabelledBatch]:
        if self.separate_updates and episode.base:
            return [episode.base, replace(episode, base=None)]
        return [episode]

    def loss(self, episode: Episode | LabelledBatch, /) -> dict[str, Tensor]:
        if isinstance(episode, LabelledBatch):
            return {"auxiliary": self._compute_auxiliary_loss(episode)}
        films = self.compute_films(episode.support)
        # One pass, so that batch normalisation sees supports and queries together.
        embedded = episode.map_inputs(lambda images: self.embed_images(images, films))
        support = embedded.support
        with disable_autocast(support.x):
            prototypes = compute_class_means(support.x, support.y, support.ways)
            total = compute_cross_entropy_loss(
                self.compute_logits(embedded.queries, prototypes), episode
            )["main"]
        if self.conditioner:
            total = total + self.penalty / 2 * self.conditioner.multipliers.square().sum()
        if episode.base:
            total = total + self._compute_auxiliary_loss(episode.base)
        return {"main": total}

    def _compute_auxiliary_loss(self, rows: LabelledBatch) -> Tensor:
        return F.cross_entropy(self.classifier(self.backbone(rows.x)), rows.y)


class TaskEmbedding(nn.Module):
    """Maps task vectors [E, D] to the FiLM gamma and beta of every layer.

    Attributes:
        multipliers: Each layer's gamma0 and beta0 [layers, 2]. At 0, FiLM is the identity.
    """

    def __init__(self, features: int, widths: list[int], original: bool) -> None:
        super().__init__()
        self.gains = nn.ModuleList(_build_film_generator(features, width) for width in widths)
        self.shifts = nn.ModuleList(_build_film_generator(features, width) for width in widths)
        self.multipliers = nn.Parameter(torch.zeros(len(widths), 2))
        self.group_sizes = [len(list(group)) for _, group in groupby(widths)]
        self.original = original
        if original:
            initialise_tadam_weights(self)

    def forward(self, tasks: Tensor) -> list[Film]:
        """Return the FiLM parameters. Networks of equal width run as one batched product."""
        films: list[Film] = []
        pairs = zip(self.gains, self.shifts, strict=True)
        for multipliers in self.multipliers.split(self.group_sizes):
            networks = [network for pair in islice(pairs, len(multipliers)) for network in pair]
            x = F.silu(
                _apply_batched_linear(networks, "project", tasks.T.expand(len(networks), -1, -1))
            )
            middle = _apply_batched_linear(networks, "middle", x)
            x = F.silu(x + middle) if self.original else x + F.silu(middle)
            x = (x + _apply_batched_linear(networks, "last", x)).mT.unflatten(0, (-1, 2))
            gammas, betas = (x * multipliers[..., None, None]).unbind(1)
            films += zip(1 + gammas, betas, strict=True)
        return films


def _build_film_generator(features: int, width: int) -> nn.ModuleDict:
    inputs = {"project": features, "middle": width, "last": width}
    return nn.ModuleDict({name: nn.Linear(size, width) for name, size in inputs.items()})


def _apply_batched_linear(networks: list[Any], name: str, x: Tensor) -> Tensor:
    """Apply layer `name` of each network to its slice of `x` [networks, inputs, E]."""
    weights = torch.stack([network[name].weight for network in networks])
    biases = torch.stack([network[name].bias for network in networks])
    return torch.baddbmm(biases[..., None], weights, x)
