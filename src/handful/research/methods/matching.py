"""Matching Networks (Vinyals et al., 2016; arXiv:1606.04080).

A query attends to the supports by cosine similarity, and a class's probability is the attention on
its supports. Full context embeddings (FCE) first encode the supports with a bidirectional LSTM, and
each query with an LSTM that attends to them for a few steps.

Departures from the paper:
- The query LSTM takes the query and its attention read-out as input, and its hidden state is
  initialised to the query.
- `scale`, and TEAM's `metric`, whose defaults have no effect.
- `balance`, which has no effect when class sizes are equal.

Shapes: E episodes, S support rows, Q queries, N classes, D features.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import Support
from handful.research.episodes.learner import EpisodeMetrics, Learner, Traits
from handful.research.episodes.ops import compute_class_means, compute_class_sums
from handful.research.networks.episodic_metric import EpisodicMetric
from handful.utils.errors import require


class Matching(Learner[Support]):
    """Attention over the support set. `shape` (D,) is needed only for FCE.

    Args:
        scale: Multiplies the cosine similarities. At the paper's 1, attention cannot be sharp.
        fce: Use full context embeddings. They depend on the order of the supports.
        steps: Number of attention steps per query, with FCE.
        balance: Divide a support's attention by the size of its class. Without this, as in the
            paper, predictions are biased towards large classes.
        metric: Use TEAM's episodic metric, which makes the method transductive.

    Example:
        >>> from handful import EpisodeSampler, LabelledSet, evaluate
        >>> data = LabelledSet.from_arrays([[1, 0], [0, 1]] * 20, ["a", "b"] * 20)
        >>> evaluate(Matching(scale=20.0), EpisodeSampler(data, ways=2), 10).accuracy
        1.0
    """

    switches = dict.fromkeys(["steps"], ("fce", True))

    def __init__(
        self,
        shape: tuple[int, ...] | None = None,
        *,
        scale: float = 1.0,
        fce: bool = False,
        steps: int = 3,
        balance: bool = True,
        metric: bool = False,
    ) -> None:
        super().__init__(Traits(transductive=metric, uses_unlabelled=metric, needs_training=fce))
        require(scale > 0, f"scale must be positive, got {scale}.")
        require(steps > 0, f"steps must be positive, got {steps}.")
        require(not fce or shape is not None, "fce=true needs a run that was trained with it.")
        self.scale = scale
        self.aggregate = compute_class_means if balance else compute_class_sums
        self.context = _FullContext(shape[0], steps) if fce and shape else None
        self.metric = EpisodicMetric() if metric else None

    def adapt(self, support: Support, /) -> Support:
        if self.context is None:
            return support
        return replace(support, x=self.context.embed_supports(support.x))

    def predict(self, support: Support, queries: Tensor, /) -> Tensor:
        """Return the class log-probabilities [E, Q, N]."""
        return self.explain(support, queries)[0]

    def explain(self, support: Support, queries: Tensor, /) -> tuple[Tensor, EpisodeMetrics]:
        if self.context:
            queries = self.context.embed_queries(queries, support.x)
        support = support.map_inputs(self._project_to_sphere)
        queries = self._project_to_sphere(queries)
        notes = {}
        if self.metric:
            # On a sphere, minus half the squared distance is the dot product plus a constant.
            distances, notes["guarded"] = self.metric.compute_squared_distances(
                support, queries, support.x
            )
            similarities = distances.mT / -2
        else:
            similarities = support.x @ queries.mT
        attention = self.aggregate(similarities.softmax(1), support.y, support.ways).mT
        return attention.clamp_min(1e-30).log().log_softmax(2), notes

    def _project_to_sphere(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=2) * self.scale**0.5


class _FullContext(nn.Module):
    """Full context embeddings of the supports and the queries."""

    def __init__(self, feature_count: int, steps: int) -> None:
        super().__init__()
        self.scanner = nn.LSTM(feature_count, feature_count, batch_first=True, bidirectional=True)
        self.reader = nn.LSTMCell(2 * feature_count, feature_count)
        self.steps = steps

    def embed_supports(self, x: Tensor) -> Tensor:
        forward, backward = self.scanner(x)[0].chunk(2, 2)
        return forward + backward + x

    def embed_queries(self, x: Tensor, examples: Tensor) -> Tensor:
        hidden = x
        cell = torch.zeros_like(x).flatten(0, 1)
        for _ in range(self.steps):
            read = (hidden @ examples.mT).softmax(2) @ examples
            inputs = torch.cat([x, read], 2).flatten(0, 1)
            output, cell = self.reader(inputs, (hidden.flatten(0, 1), cell))
            hidden = output.view_as(x) + x
        return hidden
