"""Samplers of episodes and of non-episodic batches.

Shapes: E episodes, N ways, K shots, S = N * K supports, Q queries per episode.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from handful.research.episodes.episode import BatchSource, Episode, LabelledBatch, Support
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.randomness import draw_distinct, draw_uniforms
from handful.utils.errors import InputError, format_truncated_list, require

# Row indices are drawn for a block of episodes at once, up to approximately this count.
_MAX_ROWS_PER_BLOCK = 25_000


class EpisodeIndices(NamedTuple):
    """A batch of episodes as row indices into a data set, before the inputs are gathered."""

    classes: Tensor  # [E, N]
    rows: Tensor  # [E, S + Q]
    labels: Tensor  # [E, S + Q]
    pool: Tensor  # [E, unlabelled rows]


@dataclass(frozen=True)
class EpisodeSampler(BatchSource[Episode]):
    """Samples N-way K-shot episodes with random label assignment and shuffled rows.

    Args:
        queries: Queries per class, so that an episode has `ways * queries`.
        imbalance: Concentration of a Dirichlet distribution over the classes' query counts; None
            for equal counts. If a class has too few images, the excess goes to the other classes.

    Example:
        >>> data = LabelledSet.from_arrays(torch.rand(200, 64), list(range(10)) * 20)
        >>> episodes = EpisodeSampler(data, ways=5, shots=1, queries=15).sample(range(4))
        >>> episodes.support.x.shape, episodes.queries.shape
        (torch.Size([4, 5, 64]), torch.Size([4, 75, 64]))
    """

    data: LabelledSet
    ways: int = 5
    shots: int = 1
    queries: int = 15
    imbalance: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_episode_shape(self.ways, self.shots, self.queries, self.imbalance, self.seed)
        self._check_sizes()

    def _check_sizes(self) -> None:
        check_class_sizes(self._usable_sizes_by_name, self.ways, self.shots, self.queries)

    @cached_property
    def _class_sizes(self) -> NDArray[np.int64]:
        return np.bincount(self.data.y.numpy(), minlength=len(self.data.classes))

    @cached_property
    def _usable_sizes(self) -> NDArray[np.int64]:
        """Number of rows per class that can be supports or queries."""
        return self._class_sizes

    @property
    def _usable_sizes_by_name(self) -> dict[str, int]:
        return dict(zip(self.data.classes, self._usable_sizes.tolist(), strict=True))

    @cached_property
    def _class_starts(self) -> NDArray[np.int64]:
        return self._class_sizes.cumsum() - self._class_sizes

    @cached_property
    def _rows_by_class(self) -> NDArray[np.int64]:
        return self.data.y.numpy().argsort(kind="stable")

    @cached_property
    def _max_queries_per_class(self) -> int:
        """Upper bound on the query count of one class in an episode."""
        if self.imbalance is None:
            return self.queries
        return min(self.ways * self.queries, int(self._usable_sizes.max()) - self.shots)

    def with_data(self, data: LabelledSet) -> Self:
        """Return a sampler of the same episodes from `data`, such as the features of the rows."""
        return replace(self, data=data)

    def get_training_data(self) -> LabelledSet:
        """Return the rows whose labels may be used for training."""
        return self.data

    def sample(self, indices: range, /) -> Episode:
        return self.gather_episode(self.sample_indices(indices))

    def iter_batches(
        self, indices: range, batch_size: int, *, reuse: bool = False
    ) -> Iterator[Episode]:
        # Allocating each batch of features costs more than gathering and scoring it.
        row_count = min(batch_size, len(indices)) * self.ways * (self.shots + self.queries)
        buffer = self.data.x.new_empty(row_count, *self.data.x.shape[1:]) if reuse else None
        max_rows_per_batch = batch_size * self.ways * self._max_queries_per_class
        block_size = batch_size * max(1, _MAX_ROWS_PER_BLOCK // max_rows_per_batch)
        for start in range(0, len(indices), block_size):
            block = self.sample_indices(indices[start : start + block_size])
            for fields in zip(*(field.split(batch_size) for field in block), strict=True):
                yield self.gather_episode(EpisodeIndices(*fields), buffer)

    def gather_episode(
        self, episode_indices: EpisodeIndices, buffer: Tensor | None = None
    ) -> Episode:
        """Load the inputs of `episode_indices`, using `buffer` as storage if set."""
        sizes = [self.ways * self.shots, self.ways * self.queries]
        examples, queries = self.data.gather_inputs(episode_indices.rows, buffer).split_with_sizes(
            sizes, 1
        )
        labels, targets = episode_indices.labels.split_with_sizes(sizes, 1)
        return Episode(
            Support(examples, labels, self.ways, episode_indices.classes), queries, targets
        )

    def sample_indices(self, indices: range) -> EpisodeIndices:
        """Draw the classes, row indices and labels of the episodes `indices`."""
        ways, shots = self.ways, self.shots
        classes = draw_distinct(
            self._draw_uniforms("classes", indices, ways), len(self._usable_sizes)
        )
        sizes = self._usable_sizes[classes]
        query_counts = self._draw_query_counts(indices, sizes - shots)
        rows_per_class = shots + int(query_counts.max())
        random_values = self._draw_uniforms(
            "rows", indices, ways * (shots + self._max_queries_per_class)
        )
        class_offsets = self._draw_class_offsets(
            random_values.reshape(len(indices), ways, -1)[..., :rows_per_class], sizes
        )
        # Offsets beyond the size of a small class are masked out; clipping keeps them in bounds.
        sorted_indices = self._get_class_starts(indices, classes)[..., None] + class_offsets
        rows = self._rows_by_class.take(sorted_indices, mode="clip")
        labels = np.broadcast_to(np.arange(ways)[:, None], rows.shape)
        query_mask = (
            ...
            if self.imbalance is None
            else np.arange(rows_per_class - shots) < query_counts[..., None]
        )
        supports = self._shuffle_columns(
            "supports", indices, rows[..., :shots], labels[..., :shots]
        )
        queries = self._shuffle_columns(
            "queries", indices, rows[..., shots:][query_mask], labels[..., shots:][query_mask]
        )
        rows_and_labels = map(np.hstack, zip(supports, queries, strict=True))
        empty_pool = np.empty((len(indices), 0), np.int64)
        return EpisodeIndices(
            *map(torch.from_numpy, (classes.astype(np.int64), *rows_and_labels, empty_pool))
        )

    def _draw_class_offsets(
        self, random_values: NDArray[np.float64], sizes: NDArray[np.int64]
    ) -> NDArray[np.int32]:
        """Draw row offsets within each class [E, N, K + queries], supports first."""
        return draw_distinct(random_values, sizes)

    def _get_class_starts(self, indices: range, classes: NDArray[np.int32]) -> NDArray[np.int64]:
        """Return the start index in `_rows_by_class` of each episode's classes [E, N]."""
        return self._class_starts[classes]

    def _draw_uniforms(self, stream_name: str, indices: range, count: int) -> NDArray[np.float64]:
        return draw_uniforms(self.seed, stream_name, indices, count)

    def _draw_query_counts(self, indices: range, available: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.imbalance is None:
            return np.full(available.shape, self.queries)
        import scipy.special  # Imported late: it adds 10% to a command's start-up time.

        # Gamma variates are Dirichlet proportions up to a constant factor, which cancels.
        quantiles = self._draw_uniforms("shares", indices, self.ways)
        proportions = scipy.special.gammaincinv(self.imbalance, quantiles)
        # Sainte-Lague apportionment rounds them to a fixed total, subject to per-class limits.
        query_slots = np.arange(self._max_queries_per_class)
        quotients = np.where(
            query_slots < available[..., None], proportions[..., None] / (query_slots + 0.5), -1
        )
        query_count = self.ways * self.queries
        selected_slots = (-quotients.reshape(len(indices), -1)).argpartition(query_count - 1)[
            :, :query_count
        ]
        return (selected_slots[..., None] // len(query_slots) == np.arange(self.ways)).sum(1)

    def _shuffle_columns(
        self, stream_name: str, indices: range, *columns: NDArray[Any]
    ) -> list[NDArray[Any]]:
        count = columns[0].size // len(indices)
        order = self._draw_uniforms(stream_name, indices, count).argsort()
        order += np.arange(len(indices))[:, None] * count
        return [column.ravel().take(order) for column in columns]


def check_episode_shape(
    ways: int, shots: int, queries: int, imbalance: float | None = None, seed: int = 0
) -> None:
    require(ways >= 2, f"ways must be at least 2, got {ways}.")
    require(shots >= 1, f"shots must be at least 1, got {shots}.")
    require(queries >= 1, f"queries must be at least 1, got {queries}.")
    require(seed >= 0, f"seed must not be negative, got {seed}.")
    require(
        imbalance is None or 0 < imbalance < float("inf"),
        f"imbalance must be a positive number, got {imbalance}.",
    )


def check_class_sizes(sizes: dict[str, int], ways: int, shots: int, queries: int) -> None:
    """Raise `InputError` if the class `sizes`, by name, are too small for this episode shape."""
    if ways > len(sizes):
        raise InputError(
            f"{ways}-way episodes need {ways} classes, but there are only {len(sizes)}: "
            f"{format_truncated_list(list(sizes))}."
        )
    undersized = [f"'{name}' has {size}" for name, size in sizes.items() if size < shots + queries]
    if undersized:
        raise InputError(
            f"Every class needs {shots + queries} images ({shots} as shots and {queries} as "
            f"queries), but {format_truncated_list(undersized, 10)}."
        )


@dataclass(frozen=True)
class RowSampler(BatchSource[LabelledBatch]):
    """Samples rows uniformly with replacement."""

    data: LabelledSet
    seed: int = 0

    def sample(self, indices: range, /) -> LabelledBatch:
        random_values = draw_uniforms(self.seed, "plain rows", indices, 1)[:, 0]
        rows = torch.from_numpy(random_values * len(self.data.y)).long()
        return LabelledBatch(self.data.gather_inputs(rows), self.data.y[rows])
