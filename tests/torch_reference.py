"""The torch backend, as a reference for ONNX graphs. Importers are skipped without torch."""

import pytest

torch = pytest.importorskip("torch")

from handful.research.adapters.pretrained import load_pretrained  # noqa: E402

# Test files run in parallel, and torch is very slow when its threads compete for cores.
torch.set_num_threads(1)


def open_torch_backend(name):
    return load_pretrained(name).build_encoder(torch.device("cpu"))
