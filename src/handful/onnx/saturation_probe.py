"""Generator of `saturation_probe.onnx`, which is shipped so that start-up need not import `onnx`.

Regenerate the file with `python -m handful.onnx.saturation_probe`.
"""

import numpy as np

from handful.data.images.preprocessing import Preprocessing
from handful.onnx.models import INPUT_NAME, OUTPUT_NAME, serialize_graph
from handful.onnx.quantization import quantize_graph
from handful.onnx.recorder import Graph, Value
from handful.onnx.session import PROBE_PATH, PROBE_SIZE


def build_saturation_probe() -> bytes:
    """Return a graph that sums each pixel row, as an int8 product whose weights are all 127.

    It comes from the same quantizer as the encoders' graphs, so ONNX Runtime applies the same
    operator fusion and weight prepacking to it.
    """
    graph = Graph("probe")
    rows = Value(graph, INPUT_NAME).to_float().reshape(1, PROBE_SIZE, 3 * PROBE_SIZE)
    graph.name_output(rows @ np.ones((3 * PROBE_SIZE, PROBE_SIZE)), OUTPUT_NAME)
    preprocessing = Preprocessing(PROBE_SIZE, mean=(0, 0, 0), std=(1, 1, 1))
    return serialize_graph(quantize_graph(graph, {}), preprocessing, (PROBE_SIZE, PROBE_SIZE), {})


if __name__ == "__main__":
    PROBE_PATH.write_bytes(build_saturation_probe())
