"""Global Class Representations (Li, Luo, Xiang, Huang and Wang, ICCV 2019; arXiv:1908.05257).

A table holds one trained vector for every class, base and novel. An episode's class mean is
registered against the table, and queries are compared with the selected rows. Novel classes are
trained on a few fixed shots, augmented by sample synthesis: a hallucinator (S1, with the shifts and
flips of `episodes.novel`) and random convex combinations (S2).

Departures from the paper, and details that it does not specify:
- The hallucinator was not published. Here it is a three-layer network, initialised near the
  identity and trained through the episode loss.
- The two registration embeddings have equal initial weights, so a class initially registers to its
  corresponding row.
- `temperature`, whose default has no effect. Pretrained features can have norms so large that the
  loss gradient destroys them.
- Extension to new classes fits only their rows, from their features, by clipped gradient steps on
  both losses. The rows are then used directly, as in the generalised test: after so few steps,
  registration can still select the row of an existing class.

Shapes: E episodes, S support rows, Q queries, N classes, D features, C rows of the table.
"""

import copy
from collections.abc import Iterable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, LabelledBatch, Support
from handful.research.episodes.learner import Learner, Traits
from handful.research.episodes.ops import (
    compute_class_means,
    compute_dataset_class_means,
    compute_squared_distances,
    encode_one_hot,
)
from handful.utils.errors import require

NOISE_SIZE = 128
_EXTENSION_LEARNING_RATE = 0.05


def sample_combination_weights(members: Tensor, uniforms: Tensor, max_size: int = 0) -> Tensor:
    """Return convex weights [E, N, T] over a random subset of each class's T rows (S2).

    Args:
        members: Class membership mask [E, N, T].
        uniforms: Three uniform random numbers per row [3, E or 1, 1, T].
        max_size: The maximum subset size; 0 allows the whole class.
    """
    keys, sizes, weights = uniforms
    order = torch.where(members, keys, 2).argsort(2)
    size_fraction = sizes.expand(order.shape).gather(2, order[..., :1])
    size_limit = members.sum(2, keepdim=True).clamp_max(max_size or members.shape[2])
    selected = order.argsort(2) < ((1 - size_fraction) * size_limit).ceil()
    return F.normalize((1 - weights) * selected, p=1, dim=2)


class Gcr(Learner[Tensor]):
    """A table of `classes` rows of `shape` (D,). Rows from index `base_classes` are novel classes.

    Args:
        hallucinate: Enable the hallucinator (S1).
        combine: Enable convex combinations (S2). Otherwise a novel class is the mean of its
            samples.
        combine_most: Maximum number of samples that S2 combines: 0 (all) in the paper, 4 in the
            reference code.
        registration: Enable registration (R). Otherwise the class means are used directly.
        temperature: Divides all squared distances.
        hidden: Number of units in the registration embeddings.
        extension_steps: Number of gradient steps that fit the rows of new classes.

    Example:
        >>> from handful import Conv4, Embedded, EpisodeSampler, LabelledSet, Schedule, train
        >>> data = LabelledSet.from_arrays(torch.rand(10, 1, 28, 28), list(range(5)) * 2)
        >>> model = Embedded(Conv4(1), Gcr((64,), classes=5, base_classes=3))
        >>> train(model, EpisodeSampler(data, queries=1), Schedule(steps=2)).finished
        True
    """

    traits = Traits(needs_training=True)
    switches = dict.fromkeys(("hidden", "extension_steps"), ("registration", True)) | {
        "combine_most": ("combine", True)
    }

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int,
        base_classes: int,
        *,
        hallucinate: bool = True,
        combine: bool = True,
        combine_most: int = 0,
        registration: bool = True,
        temperature: float = 1.0,
        hidden: int = 512,
        extension_steps: int = 20,
    ) -> None:
        super().__init__()
        require(temperature > 0, f"temperature must be positive, got {temperature}.")
        require(hidden > 0, f"hidden must be positive, got {hidden}.")
        require(
            extension_steps >= 0, f"extension_steps must not be negative, got {extension_steps}."
        )
        require(combine_most >= 0, f"combine_most must not be negative, got {combine_most}.")
        self.table = nn.Parameter(torch.zeros(classes, shape[0]))
        self.theta: nn.Module = nn.Sequential(
            nn.Linear(shape[0], hidden), nn.BatchNorm1d(hidden), nn.ReLU(inplace=True)
        )
        self.phi = copy.deepcopy(self.theta)
        self.hallucinator = _build_hallucinator(shape[0])
        self.temperature = temperature
        self.base_classes = base_classes
        self.hallucinate = hallucinate
        self.combine = combine
        self.uses_registration = registration
        self.combine_most = combine_most
        self.extension_steps = extension_steps

    def prepare(self, rows: Iterable[LabelledBatch], /) -> None:
        self.table.copy_(compute_dataset_class_means(rows, self.table))

    def refresh(self, rows: Iterable[LabelledBatch], /) -> None:
        if not self.uses_registration:  # The table gets no gradient, so it tracks the class means.
            self.prepare(rows)

    def adapt(self, support: Support, /) -> Tensor:
        """Return one vector per class [E, N, D]. Classes unseen in training get fitted rows."""
        if self.uses_registration and not support.known:
            return self.fit_rows(support)
        means = compute_class_means(support.x, support.y, support.ways)
        return self.register(means).softmax(2) @ self.table if self.uses_registration else means

    def recall(self, support: Support, /) -> Tensor:
        """Return each class's table row without registration, or its mean if it has no row."""
        assert support.classes is not None
        rows = self.table[support.classes.clamp_max(len(self.table) - 1)]
        means = compute_class_means(support.x, support.y, support.ways)
        return torch.where((support.classes < len(self.table)).unsqueeze(2), rows, means)

    def predict(self, class_vectors: Tensor, queries: Tensor, /) -> Tensor:
        return compute_squared_distances(queries, class_vectors) / -self.temperature

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        support = episode.support
        class_ids = episode.support.classes
        assert class_ids is not None
        means = compute_class_means(support.x, support.y, support.ways)
        is_novel = (class_ids >= self.base_classes).unsqueeze(2)
        class_vectors = torch.where(is_novel, self.synthesise(support), means)
        losses = class_vectors.new_zeros(len(class_vectors))
        if self.uses_registration:
            scores = self.register(class_vectors)
            class_vectors = scores.softmax(2) @ self.table
            losses = _compute_episode_losses(scores, class_ids)
        losses = losses + _compute_episode_losses(
            self.predict(class_vectors, episode.queries), episode.targets
        )
        return {"main": losses.mean()}

    def register(self, class_vectors: Tensor) -> Tensor:
        """Return the scores [E, N, C] of `class_vectors` [E, N, D] against each table row."""
        embeddings = self.theta(class_vectors.flatten(0, 1))
        keys = self.phi(self.table)
        return self.predict(keys[None], embeddings[None]).view(*class_vectors.shape[:2], -1)

    def synthesise(self, support: Support, generator: torch.Generator | None = None) -> Tensor:
        """Synthesise one sample per class [E, N, D]. With `generator`, episodes share the noise."""
        x = support.x
        labels = support.y
        noise_batch_size = 1 if generator else len(x)
        device = generator.device if generator else x.device
        if self.hallucinate:
            noise = torch.randn(
                noise_batch_size, x.shape[1], NOISE_SIZE, generator=generator, device=device
            ).to(x)
            hallucinated = self.hallucinator(torch.cat([x, noise.expand(len(x), -1, -1)], 2))
            x = torch.cat([x, hallucinated], 1)
            labels = labels.repeat(1, 2)
        if not self.combine:
            return compute_class_means(x, labels, support.ways)
        uniforms = torch.rand(
            3, noise_batch_size, 1, x.shape[1], generator=generator, device=device
        ).to(x)
        members = encode_one_hot(labels, support.ways, x).mT.bool()
        return sample_combination_weights(members, uniforms, self.combine_most) @ x

    def fit_rows(self, support: Support) -> Tensor:
        """Fit table rows [E, N, D] for new classes, without modifying the model."""
        examples = support.x.detach()
        shape = (len(support.x), support.ways)
        rows = compute_class_means(examples, support.y, support.ways)
        class_ids = len(self.table) + torch.arange(support.ways, device=rows.device).expand(shape)
        keys = self.phi(self.table).detach()
        generator = torch.Generator().manual_seed(0)
        for _ in range(self.extension_steps):
            embeddings = self.theta(self.synthesise(support, generator).flatten(0, 1)).detach()
            existing_scores = self.predict(keys[None], embeddings[None]).view(*shape, -1)
            with torch.enable_grad():
                new_keys = self.phi(rows.requires_grad_().flatten(0, 1)).unflatten(0, shape)
                new_scores = self.predict(new_keys, embeddings.unflatten(0, shape))
                losses = _compute_episode_losses(
                    torch.cat([existing_scores, new_scores], 2), class_ids
                )
                losses = losses + _compute_episode_losses(self.predict(rows, examples), support.y)
                [gradient] = torch.autograd.grad(losses.sum(), rows)
            clipped = gradient / gradient.norm(dim=2, keepdim=True).clamp_min(1)
            rows = rows.detach() - _EXTENSION_LEARNING_RATE * clipped
        return rows

    @torch.no_grad()
    def extended(self, support: Support) -> Self:
        """Return a copy in evaluation mode, with the classes of one episode added to its table."""
        model = copy.deepcopy(self).eval()
        model.table = nn.Parameter(torch.cat([self.table, model.fit_rows(support)[0]]))
        return model


def _compute_episode_losses(logits: Tensor, targets: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view(targets.shape).mean(1)


def _build_hallucinator(feature_count: int) -> nn.Module:
    """Build a three-layer MLP from a feature and noise to a feature, near the identity."""
    layers: list[nn.Module] = []
    for input_size in (feature_count + NOISE_SIZE, feature_count, feature_count):
        layer = nn.Linear(input_size, feature_count)
        with torch.no_grad():
            layer.weight.mul_(0.1).add_(torch.eye(feature_count, input_size))
            layer.bias.zero_()
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers)
