"""The memory bank of good patches, and each query patch's distance to its nearest neighbor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from handful.anomaly.gaussian import PatchGaussian
from handful.anomaly.quantization import QuantizedPatches, sample_rows
from handful.core.arrays import IndexArray, l2_normalize, split_into_batches
from handful.encoders.features import Features
from handful.onnx.assembly import declare_tensor, finish_graph, serialize_graph
from handful.onnx.recorder import Graph, Value
from handful.onnx.session import open_session

# Searching this many patches takes about half as long as the backbone does.
MAX_BANK_SIZE = 40_960
_PATCHES_PER_PRODUCT = 1024  # The products then stay in the processor's cache.
_QUERIES_PER_CALL = 256


@dataclass(frozen=True, eq=False)
class MemoryBank:
    """Scores patches by an ONNX graph, which an exported model also contains.

    Attributes:
        gaussian: If present, a patch's score is a geometric mean of its nearest-neighbor distance
            and its Mahalanobis distance.
    """

    patches: QuantizedPatches
    gaussian: PatchGaussian | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the open session, so that a fitted estimator can be copied."""
        return {"patches": self.patches, "gaussian": self.gaussian}

    @classmethod
    def from_sample(cls, example_patches: Sequence[QuantizedPatches], max_size: int) -> Self:
        patches = np.concatenate(example_patches)
        return cls(patches[sample_rows(len(patches), max_size)])

    def record_distances(self, queries: Value) -> Value:
        """Record the scores [n] of L2-normalized `queries` [n, width]."""
        graph = queries.graph
        quantized, scale, zero_point = graph.add_multi_output_node(
            3, "DynamicQuantizeLinear", queries
        )
        max_cosines = []
        for batch in split_into_batches(len(self.patches), _PATCHES_PER_PRODUCT):
            patches = self.patches[batch]
            inverse_norms = 1 / np.linalg.norm(patches.astype(np.float32), axis=1).clip(min=1)
            products = quantized.apply("MatMulInteger", np.ascontiguousarray(patches.T), zero_point)
            cosines = products.to_float() * (scale * inverse_norms)
            max_cosines.append(cosines.apply("ReduceMax", [1], keepdims=0))
        distances = (1 - graph.add_node("Max", *max_cosines)).clip(min=0)
        return self.gaussian.reweight_distances(distances, queries) if self.gaussian else distances

    def compute_distances(self, queries: Features | QuantizedPatches) -> Features:
        """Return a flat array with the score of each row of `queries` [..., width]."""
        rows = l2_normalize(np, queries.reshape(-1, queries.shape[-1]).astype(np.float32))
        batches = split_into_batches(len(rows), _QUERIES_PER_CALL)
        return np.concatenate(
            [self.session.run(None, {"patches": rows[batch]})[0] for batch in batches]
        )

    def find_farthest_rows(self, queries: QuantizedPatches, count: int) -> IndexArray:
        """Return the indices of the `count` rows with the highest scores, the highest first."""
        return np.argsort(-self.compute_distances(queries), kind="stable")[:count]

    @cached_property
    def session(self) -> Any:
        graph = Graph("bank")
        output = self.record_distances(Value(graph, "patches")), declare_tensor("distances")
        graph_input = declare_tensor("patches", shape=["count", self.patches.shape[1]])
        content = serialize_graph(finish_graph(graph, [graph_input], [output]))
        return open_session(content, may_saturate=False)
