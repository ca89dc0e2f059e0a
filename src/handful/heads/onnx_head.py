"""A fitted head as an ONNX graph, so that a saved model of any method runs without torch."""

from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType

import numpy as np

from handful.core.arrays import FloatArray, Tensor, ViewTensors, split_into_batches
from handful.core.head import FittedHead
from handful.encoders.features import ImageFeatures
from handful.onnx import recorder
from handful.onnx.assembly import declare_tensor, finish_graph, inline_model, serialize_graph
from handful.onnx.session import open_session

_ROWS_PER_CALL = 32
_open_cached_session = lru_cache(maxsize=2)(open_session)


@dataclass(frozen=True)
class OnnxHead:
    """Runs a serialized graph that has an input for each of `views` and the output `logits`."""

    graph: bytes
    views: tuple[str, ...]

    @classmethod
    def from_head(cls, head: FittedHead, views: tuple[str, ...]) -> "OnnxHead":
        if isinstance(head, OnnxHead):
            return head
        graph = recorder.Graph("head")
        logits = head.record_logits(recorder, {view: recorder.Value(graph, view) for view in views})
        inputs = [declare_tensor(view) for view in views]
        proto = finish_graph(graph, inputs, [(logits, declare_tensor("logits"))])
        return cls(serialize_graph(proto), views)

    def compute_logits(self, features: ImageFeatures) -> FloatArray:
        session = _open_cached_session(self.graph)
        features = features.select_views(self.views)
        batches = [
            session.run(None, features[rows].views)[0]
            for rows in split_into_batches(len(features), _ROWS_PER_CALL)
        ]
        return np.concatenate(batches, dtype=float)

    def record_logits(self, xp: ModuleType, views: ViewTensors) -> Tensor:
        return inline_model(self.graph, {view: views[view] for view in self.views}, "logits")
