"""The batch types that samplers produce and learners consume.

Shapes: E episodes, S support rows, Q queries, U unlabelled rows, N classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class LabelledBatch:
    """A non-episodic batch: inputs `x` [n, ...] and their data set class ids `y` [n]."""

    x: Tensor
    y: Tensor

    def map_inputs(self, transform: Callable[[Tensor], Tensor]) -> "LabelledBatch":
        return LabelledBatch(transform(self.x), self.y)


@dataclass(frozen=True)
class Support:
    """The support sets of a batch of episodes. Rows are not grouped, so class sizes may differ.

    Attributes:
        x: Images or features [E, S, ...].
        y: Labels in 0..N-1 [E, S]; for regression, real targets [E, S, ...].
        ways: Number of classes, N.
        classes: Data set class id of each label [E, N]; None for generated tasks.
        pool: Unlabelled inputs [E, U, ...], for semi-supervised methods.
        known: Whether these examples were in the learner's training data.
        labelled: If False, `y` is a placeholder and must not be used for learning.

    Example:
        >>> support = Support(x=torch.rand(1, 3, 64), y=torch.tensor([[0, 0, 1]]), ways=2)
        >>> support.map_inputs(lambda x: x[..., :8]).x.shape
        torch.Size([1, 3, 8])
    """

    x: Tensor
    y: Tensor
    ways: int
    classes: Tensor | None = None
    pool: Tensor | None = None
    known: bool = False
    labelled: bool = True

    def map_inputs(self, transform: Callable[[Tensor], Tensor]) -> "Support":
        pool = None if self.pool is None else transform(self.pool)
        return replace(self, x=transform(self.x), pool=pool)


@dataclass(frozen=True)
class Episode:
    """A batch of few-shot tasks.

    Attributes:
        queries: Query inputs [E, Q, ...].
        targets: Query labels [E, Q], which are never passed to `adapt` or `predict`.
        base: A non-episodic batch of the training classes, for co-training.
        unlabelled: Additional tasks with placeholder labels, for semi-supervised training.

    Example:
        >>> from handful import ProtoNet
        >>> support = Support(torch.eye(2)[None], torch.tensor([[0, 1]]), ways=2)
        >>> episode = Episode(support, queries=torch.ones(1, 1, 2), targets=torch.tensor([[0]]))
        >>> ProtoNet().loss(episode)  # The query is equidistant from both classes.
        {'main': tensor(0.6931)}
    """

    support: Support
    queries: Tensor
    targets: Tensor
    base: LabelledBatch | None = None
    unlabelled: "Episode | None" = None

    def map_inputs(self, transform: Callable[[Tensor], Tensor]) -> "Episode":
        """Apply `transform` once to all support, query and pool inputs [E, S + Q + U, ...]."""
        support = self.support
        inputs = [
            tensor for tensor in (support.x, self.queries, support.pool) if tensor is not None
        ]
        x, queries, *pool = transform(torch.cat(inputs, 1)).split(
            [tensor.shape[1] for tensor in inputs], 1
        )
        support = replace(support, x=x, pool=pool[0] if pool else None)
        return replace(self, support=support, queries=queries)


class BatchSource[Batch](ABC):
    """An infinite indexed sequence of items. Item i depends only on the seed and on i."""

    @abstractmethod
    def sample(self, indices: range, /) -> Batch:
        """Return the items at the consecutive `indices` as one batch."""

    def iter_batches(
        self, indices: range, batch_size: int, *, reuse: bool = False
    ) -> Iterator[Batch]:
        """Yield batches of `batch_size` items. With `reuse`, they may share one buffer."""
        for start in range(0, len(indices), batch_size):
            yield self.sample(indices[start : start + batch_size])
