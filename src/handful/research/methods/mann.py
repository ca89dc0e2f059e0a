"""Memory-augmented neural network (Santoro et al., ICML 2016; arXiv:1605.06065).

An episode is a sequence. At each step an LSTM receives an image and the previous image's label, and
predicts the current label. It binds images to labels in an external memory, which it reads by
similarity and writes by least recently used access.

Departures from the paper, and details that it does not specify:
- Features are standardised, which shortens the initial loss plateau.
- The controller also receives the previous read vectors.
- Each head has a distinct least used row, and writes a vector that is separate from its key.
- In a standard episode, the supports are read in a fixed shuffled order. Each query then takes one
  step from a copy of that state, so queries are independent.

Shapes: E episodes, T steps, N classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Episode, Support
from handful.research.episodes.learner import EpisodeMetrics, Learner, Traits
from handful.research.episodes.modes import disable_autocast, promote_to_float32
from handful.research.episodes.ops import encode_one_hot, get_fixed_permutation, take_rows
from handful.research.networks import lru_memory
from handful.research.networks.lru_memory import Controller, Memory
from handful.utils.errors import require

# The paper reports accuracy at these occurrences (1st, 2nd, ...) of a class in the sequence.
APPEARANCES = (1, 2, 3, 4, 5, 10)
_MAX_MEMORY_COPIES = 256  # Each query in a chunk needs one copy of the memory.


class Mann(Learner[Memory]):
    """Classifies features of `shape` (D,) into `ways` classes with an external memory.

    Args:
        hidden: Number of units in the controller.
        rows, width: The shape of the memory.
        heads: Number of read keys, and of write vectors, per step.
        decay: Factor applied to each row's usage at each step.
        standardise: Standardise the features with running statistics.

    Example:
        >>> from handful import Conv4, Embedded, EpisodeSampler, LabelledSet, Schedule, train
        >>> data = LabelledSet.from_arrays(torch.rand(10, 1, 28, 28), list(range(5)) * 2)
        >>> model = Embedded(Conv4(1), Mann((64,), ways=5))
        >>> train(model, EpisodeSampler(data, queries=1), Schedule(steps=2)).finished
        True
    """

    traits = Traits(needs_training=True, fixed_ways=True, half_precision=True)
    ways: int

    def __init__(
        self,
        shape: tuple[int, ...],
        ways: int,
        *,
        hidden: int = 200,
        rows: int = 128,
        width: int = 40,
        heads: int = 4,
        decay: float = 0.95,
        standardise: bool = True,
    ) -> None:
        super().__init__()
        require(hidden > 0, f"hidden must be positive, got {hidden}.")
        require(width > 0, f"width must be positive, got {width}.")
        require(heads > 0, f"heads must be positive, got {heads}.")
        require(rows >= heads, f"rows must be at least heads ({heads}), got {rows}.")
        require(0 <= decay <= 1, f"decay must be from 0 to 1, got {decay}.")
        self.norm = nn.BatchNorm1d(shape[0], affine=False) if standardise else nn.Identity()
        self.ways = ways
        self.heads = heads
        self.decay = decay
        self.memory_shape = (rows, width)
        # The feature weights are a separate layer, so one matrix product covers all time steps.
        self.from_features = nn.Linear(shape[0], 4 * hidden)
        self.from_state = nn.Linear(ways + heads * width + hidden, 4 * hidden, bias=False)
        self.access = nn.Linear(hidden, heads * (2 * width + 1))
        self.classifier = nn.Linear(hidden + heads * width, ways)

    def adapt(self, support: Support, /) -> Memory:
        self.require_ways(support.ways)
        order = get_fixed_permutation(support.x.shape[1], support.x.device)
        return self.run(support.x[:, order], support.y[:, order])[1]

    def predict(self, memory: Memory, queries: Tensor, /) -> Tensor:
        outputs = []
        for inputs in self._project_features(queries).split(
            max(1, _MAX_MEMORY_COPIES // len(queries)), 1
        ):
            copies = Memory(*(tensor.repeat_interleave(inputs.shape[1], 0) for tensor in memory))
            next_memory = self.step(copies, inputs.flatten(0, 1))
            outputs.append(lru_memory.get_output(next_memory).unflatten(0, inputs.shape[:2]))
        return self.classifier(torch.cat(outputs, 1))

    def loss(self, episode: Episode, /) -> dict[str, Tensor]:
        """Return the mean cross-entropy over a shuffled sequence of the supports and queries."""
        self.require_ways(episode.support.ways)
        x = torch.cat([episode.support.x, episode.queries], 1)
        y = torch.cat([episode.support.y, episode.targets], 1)
        order = torch.rand(y.shape, device=y.device).argsort(1)
        y = y.gather(1, order)
        return {"main": F.cross_entropy(self.compute_training_logits(take_rows(x, order), y).mT, y)}

    def assess(self, episode: Episode, /) -> EpisodeMetrics:
        """Return the accuracy at each class's n-th occurrence, with the queries as the sequence."""
        labels = encode_one_hot(episode.targets, self.ways, episode.queries)
        appearance = (labels.cumsum(1) * labels).sum(2)
        is_unreported = appearance > APPEARANCES[-1]
        indices = is_unreported.int().argsort(dim=1, stable=True)[:, : APPEARANCES[-1] * self.ways]
        y = episode.targets.gather(1, indices)
        appearance = appearance.gather(1, indices)
        is_correct = self.run(take_rows(episode.queries, indices), y)[0].argmax(2) == y
        return {
            f"appearance_{n}": (is_correct & (appearance == n)).sum(1) / (appearance == n).sum(1)
            for n in APPEARANCES
        }

    def run(self, x: Tensor, y: Tensor) -> tuple[Tensor, Memory]:
        """Return the logits [E, T, N] of a sequence and the final state.

        The logits of each step are computed before its label is input.
        """
        features = promote_to_float32(self._project_features(x))
        labels = encode_one_hot(y, self.ways, x)
        steps = lru_memory.unroll(self._get_controller(), self.create_memory(x), features, labels)
        outputs = []
        with disable_autocast(x):
            for memory, _ in steps:
                outputs.append(lru_memory.get_output(memory))
        return self.classifier(torch.stack(outputs, 1)), memory

    def compute_training_logits(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the logits of `run`, with a faster backward pass."""
        features = self._project_features(x)
        labels = encode_one_hot(y, self.ways, x)
        outputs = lru_memory.run_sequence(
            self._get_controller(), self.create_memory(x), features, labels
        )
        return self.classifier(outputs)

    def _project_features(self, x: Tensor) -> Tensor:
        return self.from_features(self.norm(x.flatten(0, 1))).unflatten(0, x.shape[:2])

    def _get_controller(self) -> Controller:
        return Controller(self.from_state.weight, self.access.weight, self.access.bias, self.decay)

    def create_memory(self, like: Tensor) -> Memory:
        """Return the initial state, with the batch size, dtype and device of `like`."""
        (rows, width) = self.memory_shape
        hidden = self.access.in_features
        episode_count = len(like)
        return Memory(
            rows=like.new_full((episode_count, rows, width), 1e-6),
            usage=like.new_zeros(episode_count, rows),
            read_weights=like.new_zeros(episode_count, self.heads, rows),
            read=like.new_zeros(episode_count, self.heads * width),
            hidden=like.new_zeros(episode_count, hidden),
            cell=like.new_zeros(episode_count, hidden),
            label=like.new_zeros(episode_count, self.ways),
        )

    def step(self, memory: Memory, features: Tensor) -> Memory:
        """Return the state after one step on the projected `features` [E, 4 * hidden]."""
        with disable_autocast(features):
            return lru_memory.step(self._get_controller(), memory, features)[0]
