"""Loading a pretrained timm model together with its preprocessing."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.data.images.decode import Pixels
from handful.data.images.preprocessing import Preprocessing
from handful.encoders.checkpoints import wrap_weight_errors
from handful.encoders.directories import (
    compute_directory_digest,
    is_directory_name,
    read_weights_directory,
)
from handful.encoders.features import Features
from handful.encoders.specs import (
    TIMM_PREPROCESSING_KEYS,
    BuiltinBackbone,
    apply_timm_config,
    create_unknown_encoder_error,
    find_builtin_backbone,
    parse_input_size,
)
from handful.onnx.architectures import Transformer
from handful.onnx.models import INPUT_NAME, OUTPUT_NAME
from handful.onnx.pooling import ViewWidths
from handful.onnx.recorder import Graph
from handful.research.adapters.layer_outputs import MultiViewModel
from handful.research.adapters.torch_network import TorchNetwork
from handful.research.adapters.tracing import trace_module
from handful.research.episodes.labelled import scale_pixels
from handful.research.networks.timm_models import (
    create_pretrained_timm_model,
    find_published_weights,
)
from handful.utils.errors import InputError
from handful.utils.storage import compute_file_digest

# The keys of timm's `pretrained_cfg` that a weights directory may override.
_ALLOWED_CONFIG_KEYS = (*TIMM_PREPROCESSING_KEYS, "input_size", "num_classes")


class _L2Normalize(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=-1)


class _PixelInputModel(nn.Module):
    """Normalizes uint8 pixels, and passes them to `network`."""

    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network
        self.preprocessing = preprocessing

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(scale_pixels(pixels, self.preprocessing))


@dataclass(frozen=True)
class PretrainedModel:
    """A torch model with its input preprocessing.

    Attributes:
        architecture: The timm name. Empty for a run's backbone, whose features are not normalized.
        views: The views of a built-in backbone, whose model L2-normalizes each of them.
    """

    model: nn.Module
    preprocessing: Preprocessing
    weights_digest: str
    architecture: str = ""
    views: ViewWidths = ()
    smoothed: ClassVar[bool] = False

    @property
    def network(self) -> nn.Module:
        """The module from normalized images to features, in evaluation mode."""
        if self.architecture and not self.views:
            return nn.Sequential(self.model, _L2Normalize()).eval()
        return self.model.eval()

    @property
    def title(self) -> str:
        """The model's name in messages."""
        return self.architecture or "the run's backbone"

    def build_encoder(self, device: torch.device) -> TorchNetwork:
        """Build the encoder network that runs this model on `device`."""
        return TorchNetwork(
            self.network, self.preprocessing, self.weights_digest, device, self.views
        )

    def build_float_graph(self, probes: Pixels) -> tuple[Graph, Features, ViewWidths]:
        """Return the traced float32 graph, torch's features of `probes`, and the views."""
        reference = self.build_encoder(torch.device("cpu"))
        onnx_model = trace_module(
            _PixelInputModel(self.network, self.preprocessing),
            torch.from_numpy(probes[:1]),
            input_name=INPUT_NAME,
            output_name=OUTPUT_NAME,
            description=self.title,
        )
        return Graph.from_proto(onnx_model.graph), reference.encode(probes), reference.views


def load_pretrained(name: str) -> PretrainedModel:
    """Load a model by name, with an optional `@SIZE` suffix, or from an absolute directory path."""
    if builtin := find_builtin_backbone(name):
        return _load_builtin_backbone(builtin)
    if is_directory_name(name):
        return _load_weights_directory(Path(name))
    timm_name = name.partition("@")[0]
    tagged_names = timm.list_pretrained()
    untagged_names = {tagged_name.partition(".")[0] for tagged_name in tagged_names}
    if timm_name not in tagged_names and timm_name not in untagged_names:
        raise create_unknown_encoder_error(name, tagged_names)
    size = parse_input_size(name)
    weights_path = find_published_weights(timm_name)
    return _load_timm_model(
        timm_name, weights_path, compute_file_digest(weights_path), {}, {}, size
    )


def _load_builtin_backbone(backbone: BuiltinBackbone) -> PretrainedModel:
    spec = backbone.spec
    architecture = spec.architecture
    model_arguments = {}
    if isinstance(architecture, Transformer):
        model_arguments = {
            "img_size": spec.preprocessing.size,
            "embed_dim": architecture.width,
            "depth": architecture.depth,
            "num_heads": architecture.heads,
            "act_layer": "gelu_tanh" if architecture.gelu_approximation == "tanh" else "gelu",
        }
    with wrap_weight_errors(backbone.weights_path, backbone.name):
        tensors = {name: torch.from_numpy(array) for name, array in backbone.read_arrays().items()}
        timm_model = create_pretrained_timm_model(
            spec.timm_name, {"state_dict": tensors}, model_arguments
        )
    model = MultiViewModel(timm_model, spec.views)
    views = model.compute_view_widths(spec.preprocessing.size)
    return PretrainedModel(
        model, spec.preprocessing, backbone.weights_digest, spec.timm_name, views
    )


def _load_weights_directory(directory: Path) -> PretrainedModel:
    weights_path, config = read_weights_directory(directory)
    architecture = config["architecture"]
    if not timm.is_model(architecture):
        raise InputError(
            f"Cannot tell which timm model {weights_path} holds: '{architecture}' is not one. Put "
            "its config.json in the same directory, or name the file TIMM-NAME.safetensors."
        )
    config_overrides = {
        key: value
        for key, value in config.get("pretrained_cfg", config).items()
        if key in _ALLOWED_CONFIG_KEYS
    }
    # Only architecture arguments are passed on: a config must not make timm read other files.
    model_arguments = {
        key: value
        for key, value in config.get("model_args", {}).items()
        if not any(word in key for word in ("path", "pretrained", "dir"))
    }
    digest = compute_directory_digest(directory)
    return _load_timm_model(architecture, weights_path, digest, config_overrides, model_arguments)


def _load_timm_model(
    name: str,
    weights_path: Path,
    weights_digest: str,
    config_overrides: dict[str, Any],
    model_arguments: dict[str, Any],
    size: int | None = None,
) -> PretrainedModel:
    default_config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    config = replace(default_config, **config_overrides)
    preprocessing = apply_timm_config(
        Preprocessing(0, config.mean, config.std), name, asdict(config)
    )
    preprocessing = replace(preprocessing, size=size or preprocessing.size)
    if config.fixed_input_size:
        model_arguments = model_arguments | {"img_size": preprocessing.size}
    with wrap_weight_errors(weights_path, name):
        overlay = config_overrides | {"file": str(weights_path)}
        model = create_pretrained_timm_model(name, overlay, model_arguments)
    return PretrainedModel(model, preprocessing, weights_digest, name)
