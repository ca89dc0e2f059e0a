"""Embeds ONNX graphs in a model, so that a worker needs no shared disk and no download."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import cast

from handful.encoders.backends.base import InferenceBackend
from handful.encoders.backends.onnx import OnnxBackend
from handful.encoders.encoder import Encoder
from handful.heads.selection import require_savable
from handful.model import Model
from handful.utils.errors import InputError


@dataclass(frozen=True)
class _SelfContainedEncoder(Encoder):
    """An encoder that loads its backbones from `graphs`: serialized ONNX models by name."""

    graphs: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def _open_backend(self, name: str, as_graph: bool) -> InferenceBackend:
        backend = OnnxBackend(self.graphs[name])
        if not backend.passes_self_test():
            raise InputError(
                f"The int8 graph of {name}, which the driver built, fails its self-test on a "
                "worker's processor. Start the job on a machine with the workers' processor type, "
                "or fit the model again with float32 precision."
            )
        return backend


def embed_graphs(model: Model, *, use_cache: bool) -> Model:
    """Return a picklable copy of `model` that contains the ONNX graph of every backbone.

    Each graph is opened on first use. `use_cache` enables the feature cache for the copy.
    """
    require_savable(model.method, model.traits)
    if model.encoder is None:
        raise InputError("This model was fitted on a feature matrix, so it cannot take images.")
    return model.map_encoders(lambda encoder: _embed_encoder_graphs(encoder, use_cache))


def _embed_encoder_graphs(encoder: Encoder, use_cache: bool) -> Encoder:
    encoder = encoder.with_onnx_backends()
    graphs = {
        name: cast(OnnxBackend, encoder.load_backbone(name).backend).read_graph()
        for name in encoder.backbone_names
    }
    settings = {setting.name: getattr(encoder, setting.name) for setting in fields(Encoder)}
    settings |= {"use_cache": use_cache, "_loaded_backbones": {}}
    return _SelfContainedEncoder(**settings, graphs=graphs)
