"""The base classes: `Trainable` for the training loop, and `Learner` for few-shot methods."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, LabelledBatch, Support
from handful.research.episodes.modes import (
    disable_autocast,
    promote_to_float32,
    use_batch_statistics,
)
from handful.research.episodes.ops import encode_one_hot
from handful.utils.errors import require
from handful.utils.progress import track_progress

# Named diagnostics of a prediction, one value per episode [E]. Evaluation reports their means.
type EpisodeMetrics = dict[str, Tensor]

# Approximate limit on the intermediate tensor elements in one call of an inductive learner.
_VALUES_PER_CALL = 30_000_000


@dataclass(frozen=True)
class Traits:
    """The capabilities and requirements of a learner, used by callers and the contract tests.

    Attributes:
        transductive: The prediction for a query may depend on the other queries.
        uses_unlabelled: Predictions depend on the unlabelled inputs in `Support.pool`, if any.
        needs_unlabelled: One of the selected options has no effect without `Support.pool`.
        needs_training: The learner has parameters, and is rejected until they are trained.
        on_maps: Inputs are feature maps [C, H, W] rather than vectors.
        from_attributes: Support rows are class attribute vectors rather than examples.
        cotrains: The loss uses `Episode.base`.
        half_precision: As a head, the learner can be trained in mixed precision.
        batch_statistics: The backbone normalises supports and queries with batch statistics.
        fixed_ways: The output layer has a fixed number of classes, `Learner.ways`.
        wraps: The learner trains another learner, `inner`, and inherits its traits.

    Example:
        >>> from handful import Team
        >>> Team().traits.transductive, Team(metric=False, bisim=False).traits.transductive
        (True, False)
    """

    transductive: bool = False
    needs_training: bool = False
    on_maps: bool = False
    from_attributes: bool = False
    cotrains: bool = False
    half_precision: bool = False
    batch_statistics: bool = False
    fixed_ways: bool = False
    wraps: bool = False
    uses_unlabelled: bool = False
    needs_unlabelled: bool = False


class Trainable[Batch](nn.Module):
    """The interface that the training loop requires of a model.

    Attributes:
        replayable: Whether the loss can be captured in a CUDA graph: it runs the same kernels for
            every batch of one shape and never synchronises with the device. The flag is trusted
            only on classes defined in handful.
    """

    replayable = True

    def loss(self, batch: Batch, /) -> dict[str, Tensor]:
        """Compute one loss per parameter group. Each loss updates only the group of its name."""
        raise NotImplementedError

    def groups(self) -> dict[str, list[nn.Parameter]]:
        """Return the trainable parameters by group name. Each group has a separate optimiser."""
        return {"main": [parameter for parameter in self.parameters() if parameter.requires_grad]}

    def split_batch(self, batch: Batch, /) -> Iterable[Any]:
        """Split a step's `batch` into sub-batches, each followed by an optimiser update.

        A sub-batch updates only the groups that its loss names. Groups that are never named
        together may share parameters, and each has separate optimiser state for them.
        """
        return [batch]

    def prepare(self, rows: Iterable[LabelledBatch], /) -> None:
        """Initialise from the training data before the first step. `rows` is loaded lazily."""
        self.refresh(rows)

    def refresh(self, rows: Iterable[LabelledBatch], /) -> None:
        """Update training data statistics, before each validation and after the last step."""

    def mark_trained(self) -> None:
        """Set the `trained` flag of all nested learners. Custom training loops must call this."""
        for module in self.modules():
            if isinstance(module, Learner) and hasattr(module, "trained"):
                module.get_buffer("trained").fill_(True)


class Learner[State](Trainable[Episode]):
    """A few-shot method: `adapt` computes a state from a support set, and `predict` scores queries.

    The task state is returned by `adapt`, and must not be stored on `self`.

    Attributes:
        switches: Maps each conditional option to the (option, value) pair that enables it.

    Example:
        >>> class Attention(Learner):
        ...     def adapt(self, support):
        ...         return support
        ...     def predict(self, support, queries):
        ...         return queries @ support.x.mT @ F.one_hot(support.y, support.ways).float()
        >>> learner, support = Attention(), Support(torch.eye(2)[None], torch.tensor([[1, 0]]), 2)
        >>> learner.predict(learner.adapt(support), torch.tensor([[[1.0, 0.0]]])).tolist()
        [[[0.0, 1.0]]]
    """

    traits = Traits()
    switches: ClassVar[Mapping[str, tuple[str, object]]] = {}
    ways: int | None = None

    def __init__(self, traits: Traits | None = None) -> None:
        """Pass `traits` to override the class attribute when traits depend on options."""
        super().__init__()
        self.traits = traits or self.traits
        if self.traits.needs_training:
            self.register_buffer("trained", torch.tensor(False))

    def adapt(self, support: Support, /) -> State:
        """Compute the task state that `predict` needs from `support`."""
        raise NotImplementedError

    def predict(self, state: State, queries: Tensor, /) -> Tensor:
        """Compute logits [E, Q, N] for `queries` [E, Q, ...]."""
        raise NotImplementedError

    def explain(self, state: State, queries: Tensor, /) -> tuple[Tensor, EpisodeMetrics]:
        """Return the logits of `predict` and the method's per-episode diagnostics."""
        return self.predict(state, queries), {}

    def assess(self, episode: Episode, /) -> EpisodeMetrics:
        """Compute additional evaluation metrics, which may use the targets. NaNs are ignored."""
        return {}

    def recall(self, support: Support, /) -> State:
        """Adapt for generalised evaluation, where `support.classes` are training class ids."""
        return self.adapt(support)

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        return compute_cross_entropy_loss(
            self.predict(self.adapt(episode.support), episode.queries), episode
        )

    def split(self) -> tuple[nn.Module | None, "Learner[Any]"]:
        """Return the task-independent backbone (or None) and the learner that uses its features."""
        return None, self

    def require_ways(self, class_count: int, output_count: int | None = None) -> None:
        """Raise `SettingError` if a fixed head does not have `class_count` outputs.

        Pass `output_count` instead of setting `ways` if only a forward pass can determine it.
        """
        output_count = output_count or self.ways
        require(
            output_count in (None, class_count),
            f"This model has a fixed head for {output_count} classes, but was given {class_count}. "
            f"Train one with train.ways={class_count}, or choose a method without a fixed head.",
        )

    def require_trained(self) -> None:
        for module in self.modules():
            require(
                not isinstance(module, Learner) or bool(getattr(module, "trained", True)),
                f"{type(module).__name__} has not been trained, so its outputs would be random.",
            )

    def explain_in_batches(
        self, state: State, queries: Tensor, support: Support
    ) -> tuple[Tensor, set[str]]:
        """Score all `queries` of one task, in batches unless the method is transductive.

        Returns:
            The logits [Q, N] on the CPU, and the names of the diagnostics that were non-zero.
        """
        # A query may be paired with every support row; a feature map only with every class.
        pairs_per_query = support.ways if self.traits.on_maps else support.x.shape[1]
        batch_size = max(1, _VALUES_PER_CALL // (max(pairs_per_query, 64) * queries[:, 0].numel()))
        batch_logits = []
        nonzero_metrics = set()
        with track_progress("Scoring images", queries.shape[1]) as progress_bar:
            for batch in [queries] if self.traits.transductive else queries.split(batch_size, 1):
                logits, metrics = self.explain(state, batch)
                batch_logits.append(logits[0].cpu())
                nonzero_metrics |= {name for name, value in metrics.items() if value.any()}
                progress_bar.advance(batch.shape[1])
        return torch.cat(batch_logits), nonzero_metrics


def find_unused_options(method: type[Learner[Any]], options: Mapping[str, Any]) -> dict[str, str]:
    """Return the reason for each non-default option whose switch is disabled, by option name."""
    defaults = {
        name: parameter.default for name, parameter in inspect.signature(method).parameters.items()
    }
    values = {**defaults, **options}
    return {
        name: f"it needs {switch}={str(value).lower()}"
        for name, (switch, value) in method.switches.items()
        if name in defaults and values[name] != defaults[name] and values.get(switch) != value
    }


def reject_unused_options(
    method: type[Learner[Any]], options: Mapping[str, Any], explicit_names: Iterable[str]
) -> None:
    """Raise `SettingError` if an option in `explicit_names` has no effect under `options`."""
    unused = find_unused_options(method, options)
    for name in explicit_names:
        require(name not in unused, f"The option '{name}' would do nothing: {unused.get(name)}.")


def compute_cross_entropy_loss(logits: Tensor, episode: Episode) -> dict[str, Tensor]:
    """Compute the cross-entropy of `logits` [E, Q, N] against `episode.targets`."""
    return {"main": F.cross_entropy(logits.flatten(0, 1), episode.targets.flatten())}


def compute_squared_error_loss(logits: Tensor, episode: Episode) -> dict[str, Tensor]:
    """Compute Relation Net's loss: the MSE between sigmoid scores and one-hot targets."""
    one_hot_targets = encode_one_hot(episode.targets, logits.shape[2], logits)
    return {"main": F.mse_loss(logits.sigmoid(), one_hot_targets)}


class Embedded(Learner[Any]):
    """Combines a `backbone` that embeds images with a `head` that learns from the features.

    Example:
        >>> from handful import Conv4, ProtoNet
        >>> support = Support(torch.rand(1, 5, 1, 28, 28), torch.arange(5)[None], ways=5)
        >>> Embedded(Conv4(channels=1), ProtoNet()).adapt(support).shape
        torch.Size([1, 5, 64])
    """

    def __init__(self, backbone: nn.Module, head: Learner[Any]) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.traits = head.traits
        self.ways = head.ways

    def embed(self, images: Tensor) -> Tensor:
        """Embed `images` [E, n, ...] as features [E, n, D] of at least float32 precision."""
        if self.traits.batch_statistics:
            with use_batch_statistics(self.backbone):
                return promote_to_float32(torch.stack([self.backbone(task) for task in images]))
        return promote_to_float32(
            self.backbone(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        )

    def adapt(self, support: Support, /) -> Any:
        return self.head.adapt(support.map_inputs(self.embed))

    def recall(self, support: Support, /) -> Any:
        return self.head.recall(support.map_inputs(self.embed))

    def predict(self, state: Any, queries: Tensor, /) -> Tensor:
        return self.head.predict(state, self.embed(queries))

    def explain(self, state: Any, queries: Tensor, /) -> tuple[Tensor, EpisodeMetrics]:
        return self.head.explain(state, self.embed(queries))

    def assess(self, episode: Episode, /) -> EpisodeMetrics:
        if type(self.head).assess is Learner.assess:  # Avoids an unnecessary backbone pass.
            return {}
        return self.head.assess(self.embed_episode(episode))

    def embed_episode(self, episode: Episode) -> Episode:
        if self.traits.batch_statistics:
            support = episode.support.map_inputs(self.embed)
            return replace(episode, support=support, queries=self.embed(episode.queries))
        # One forward pass, so that batch statistics cover both supports and queries.
        return episode.map_inputs(self.embed)

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        embedded = self.embed_episode(episode)
        if self.traits.half_precision:
            return self.head.loss(embedded)
        with disable_autocast(embedded.queries):
            return self.head.loss(embedded)

    def prepare(self, rows: Iterable[LabelledBatch], /) -> None:
        self.head.prepare(batch.map_inputs(self.backbone) for batch in rows)

    def refresh(self, rows: Iterable[LabelledBatch], /) -> None:
        self.head.refresh(batch.map_inputs(self.backbone) for batch in rows)

    def split(self) -> tuple[nn.Module | None, Learner[Any]]:
        return (None, self) if self.traits.batch_statistics else (self.backbone, self.head)
