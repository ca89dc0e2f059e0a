"""MetaGAN (Zhang, Che, Ghahramani, Bengio and Song, NeurIPS 2018).

A few-shot classifier is the discriminator of a GAN. A generator conditioned on the support set
produces fakes close to the real data. The classifier must assign them to an extra class, which
tightens its decision boundaries around the real classes. The real-or-fake loss needs no labels, so
it can use unlabelled images and entire unlabelled tasks.

No code was published. Details that the paper does not specify:
- The fake class's logit is fixed at 0, so the logits of any learner can be used.
- Both networks are updated simultaneously from one batch of fakes: by default, one per query.
- Fakes are normalised with the real images' batch statistics, and do not contribute to them.
  Separate statistics would amplify low-contrast fakes to the contrast of real images.
- In an unlabelled task each support is a separate class; MAML adapts on the real-or-fake loss only.
- `variety`, whose default has no effect.
- In evaluation, MAML's inner steps use the same noise for every task.

Departures from the paper, enabled in the shipped recipes but not by default:
- `generator="splice"` with `likeness`. The paper's generator receives only the mean encoding of the
  supports, and on Omniglot learns to generate the same fakes for every task.
- A `weight` below 1. Rejecting fakes that resemble the supports competes with the classification
  loss, especially in MAML's inner steps.

Shapes: E episodes, S support rows, Q queries, N classes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.learner import Embedded, Learner, Traits, compute_cross_entropy_loss
from handful.research.episodes.ops import compute_safe_sqrt
from handful.research.networks.gan_gradients import precompute_gan_gradients
from handful.research.networks.generator import SpliceGenerator, TaskGenerator
from handful.research.networks.gradient_based import GradientBasedLearner
from handful.research.networks.shared_statistics import SharedStatistics
from handful.utils.errors import require

_GENERATORS: dict[str, type[TaskGenerator | SpliceGenerator]] = {
    "task": TaskGenerator,
    "splice": SpliceGenerator,
}


def compute_real_losses(logits: Tensor) -> Tensor:
    """Return -log p(any real class) for `logits` [E, n, N], averaged over rows: [E]."""
    return F.softplus(-logits.logsumexp(2)).mean(1)


def compute_fake_losses(logits: Tensor) -> Tensor:
    """Return -log p(fake) for `logits` [E, n, N], averaged over rows: [E]."""
    return F.softplus(logits.logsumexp(2)).mean(1)


def compute_moment_matching_loss(fakes: Tensor, real: Tensor) -> Tensor:
    """Return the squared error between the per-pixel mean and std of `fakes` and of `real`.

    Moments are computed per task, and the error is divided by the mean variance of `real`.
    """
    (fake_variance, fake_mean), (variance, mean) = (torch.var_mean(x, 1) for x in (fakes, real))
    std_difference = compute_safe_sqrt(fake_variance) - compute_safe_sqrt(variance)
    squared_errors = (fake_mean - mean).square() + std_difference.square()
    return squared_errors.mean() / variance.mean().clamp_min(1e-12)


def _concatenate_real_inputs(episode: Episode) -> Tensor:
    pool = episode.support.pool
    return episode.queries if pool is None else torch.cat([episode.queries, pool], 1)


class MetaGan(Learner[Any]):
    """Trains the learner `inner` against a generator of inputs of `input_shape`.

    Args:
        noise: The dimension of the generator's noise input.
        width: Number of filters, or units, in the generator's layers.
        weight: The weight of the real-or-fake loss relative to the cross-entropy; 1 in the paper.
        variety: The weight of the moment matching term in the generator's loss. The paper has none;
            with Relation Net, the `task` generator then tends to mode collapse.
        generator: `task` is the paper's. `splice` generates each fake from two supports.
        likeness: The weight of the splice generator's pixel reconstruction loss.
        fakes: Number of fakes per task in training; 0 means one per query. MAML's inner steps
            always use one per support.

    Example:
        >>> from handful import Conv4, EpisodeSampler, LabelledSet, Maml, Schedule, train
        >>> data = LabelledSet.from_arrays(torch.rand(10, 1, 28, 28), list(range(5)) * 2)
        >>> model = MetaGan(Maml(Conv4(1), (64,), ways=5), input_shape=(1, 28, 28))
        >>> train(model, EpisodeSampler(data, queries=1), Schedule(steps=2)).finished
        True
    """

    traits = Traits(needs_training=True, wraps=True)
    switches = dict.fromkeys(["likeness"], ("generator", "splice"))

    def __init__(
        self,
        inner: Learner[Any],
        input_shape: tuple[int, ...],
        *,
        noise: int = 100,
        width: int = 64,
        weight: float = 1.0,
        variety: float = 0.0,
        generator: Literal["task", "splice"] = "task",
        likeness: float = 4.0,
        fakes: int = 0,
    ) -> None:
        # Its inner steps then use any unlabelled images.
        has_inner_loop = isinstance(inner, GradientBasedLearner)
        super().__init__(
            replace(inner.traits, needs_training=True, wraps=True, uses_unlabelled=has_inner_loop)
        )
        require(noise > 0, f"noise must be positive, got {noise}.")
        require(width > 0, f"width must be positive, got {width}.")
        require(weight >= 0, f"weight must not be negative, got {weight}.")
        require(variety >= 0, f"variety must not be negative, got {variety}.")
        require(likeness >= 0, f"likeness must not be negative, got {likeness}.")
        require(fakes >= 0, f"fakes must not be negative, got {fakes}.")
        require(generator in _GENERATORS, f"generator must be task or splice, got {generator!r}.")
        self.inner = inner
        self.ways = inner.ways
        self.weight = weight
        self.variety = variety
        self.likeness = likeness
        self.fakes_per_task = fakes
        self.generator = _GENERATORS[generator](input_shape, noise, width)

    @property
    def backbone(self) -> nn.Module:
        return self.inner.get_submodule("backbone")

    def groups(self) -> dict[str, list[nn.Parameter]]:
        return {"main": self.inner.groups()["main"], "generator": [*self.generator.parameters()]}

    def split(self) -> tuple[nn.Module | None, Learner[Any]]:
        return (None, self) if isinstance(self.inner, GradientBasedLearner) else self.inner.split()

    def generate_fakes(self, supports: Tensor, count: int) -> Tensor:
        """Generate fakes [E, count, ...] for `supports` [E, S, ...]."""
        return self.generator(supports, self._sample_noise(supports, count))

    def adapt(self, support: Support, /) -> Any:
        if not isinstance(self.inner, GradientBasedLearner):
            return self.inner.adapt(support)
        with torch.no_grad():
            fakes = self.generate_fakes(support.x, support.x.shape[1])

        def compute_real_or_fake_loss(logits: Tensor, score: Callable[[Tensor], Tensor]) -> Tensor:
            if support.pool is not None:
                logits = torch.cat([logits, score(support.pool)], 1)
            return self.weight * (compute_real_losses(logits) + compute_fake_losses(score(fakes)))

        return self.inner.adapt(support, compute_real_or_fake_loss)

    def predict(self, state: Any, queries: Tensor, /) -> Tensor:
        """Return the logits of the real classes only."""
        return self.inner.predict(state, queries)

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        count = self.fakes_per_task or episode.queries.shape[1]
        tasks = [episode]
        if episode.unlabelled:
            tasks.append(self._assign_index_labels(episode.unlabelled))
        fakes, penalties = zip(
            *(self._generate_with_penalty(task.support.x, count) for task in tasks), strict=True
        )
        real, fake = zip(*map(self._discriminate, tasks, fakes), strict=True)
        scores = [logits.logsumexp(2, True) for logits in fake]  # The logit of real versus fake.
        real_or_fake = torch.cat([*map(compute_real_losses, real)]) + torch.cat(
            [*map(compute_fake_losses, scores)]
        )
        classification_loss = compute_cross_entropy_loss(
            real[0][:, : episode.targets.shape[1]], episode
        )["main"]
        main = classification_loss + self.weight * real_or_fake.mean()
        adversarial = torch.cat([*map(compute_real_losses, scores)]).mean()
        if not self.traits.transductive:
            weights = self.inner.groups()["main"]
            main, adversarial = precompute_gan_gradients(main, adversarial, weights, fakes, scores)
        generator_loss = adversarial + sum(penalties) / len(tasks)
        if self.variety:
            mismatch = compute_moment_matching_loss(fakes[0], episode.queries)
            generator_loss = generator_loss + self.variety * mismatch
        return {"main": main, "generator": generator_loss}

    def _generate_with_penalty(self, supports: Tensor, count: int) -> tuple[Tensor, Tensor | float]:
        """Return the fakes and the generator's weighted reconstruction loss."""
        if not isinstance(self.generator, SpliceGenerator):
            return self.generate_fakes(supports, count), 0.0
        fakes, error = self.generator.generate_with_loss(
            supports, self._sample_noise(supports, count)
        )
        return fakes, self.likeness * error

    def _sample_noise(self, supports: Tensor, count: int) -> Tensor:
        """Return noise [E, count, noise_size]: random in training, fixed in evaluation."""
        size = (len(supports), count, self.generator.noise_size)
        if self.training:
            return torch.randn(size, dtype=supports.dtype, device=supports.device)
        fixed = torch.randn(size[1:], generator=torch.Generator().manual_seed(0))
        return fixed.to(supports).expand(size)

    def _discriminate(self, episode: Episode, fakes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the real inputs (queries, then pool) and the logits of `fakes`."""
        if not isinstance(self.inner, Embedded):
            state = self.adapt(episode.support)
            return self.predict(state, _concatenate_real_inputs(episode)), self.predict(
                state, fakes
            )
        with SharedStatistics() as statistics:
            episode = self.inner.embed_episode(episode)
            state = self.inner.head.adapt(episode.support)
            real = self.inner.head.predict(state, _concatenate_real_inputs(episode))
            statistics.freeze()
            return real, self.predict(state, fakes)

    def _assign_index_labels(self, tasks: Episode) -> Episode:
        """Return the unlabelled `tasks` with each support labelled by its index, modulo `ways`."""
        support = tasks.support
        ways = self.ways or support.x.shape[1]
        labels = torch.arange(support.x.shape[1], device=support.x.device) % ways
        support = replace(support, y=labels.expand_as(support.y), ways=ways)
        return replace(tasks, support=support)
