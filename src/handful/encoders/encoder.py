"""The encoder that a user selects: one or more backbones, each loaded on first use."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from handful.data.images.depth import DepthScale
from handful.data.images.preprocessing import Preprocessing
from handful.data.images.task_scale import fit_depth_scale
from handful.encoders.backends.base import InferenceBackend
from handful.encoders.backends.loading import open_backend, open_or_build_graph, selects_gpu
from handful.encoders.backends.onnx import LEGACY_INT8_PRECISION, get_graph_path
from handful.encoders.directories import (
    compute_directory_digest,
    is_directory_name,
    is_run_directory,
)
from handful.encoders.encoding import LoadedBackbone
from handful.encoders.features import PIXEL_VIEW, ViewWeights
from handful.encoders.presets import (
    PRESET_STAGES,
    EncoderStage,
    get_encoder_stages,
    resolve_encoder,
)
from handful.registry import BACKEND_FUNCTIONS
from handful.utils.errors import InputError, require
from handful.utils.extras import require_research
from handful.utils.hardware import check_device_name

PRECISIONS = ("auto", "float32", LEGACY_INT8_PRECISION)


@dataclass(frozen=True)
class BackboneRecord:
    """The weights digest and the preprocessing of a backbone when a model was fitted."""

    weights: str
    preprocessing: Preprocessing


@dataclass(frozen=True)
class EncoderSpec:
    """The settings that define an encoder's features, which a saved model must restore.

    Attributes:
        name: A result of `resolve_encoder`.
        run: The directory of the training run that the user passed, if any. It equals `name`,
            unless the run was trained on the features of a frozen encoder.
        depth_scale: The scaling of images with more than 8 bits per sample.
        statistics: The batch normalization statistics of a run's backbone on the examples, as
            safetensors. Empty unless the run's method needs them.
        records: One per backbone, for a saved model. With records, a run's backbone runs as an
            ONNX graph, so that torch is needed only to build that graph.
    """

    name: str
    _: KW_ONLY
    precision: str = "auto"
    run: Path | None = None
    depth_scale: DepthScale = field(default_factory=DepthScale)
    statistics: bytes = field(default=b"", repr=False)
    records: tuple[BackboneRecord, ...] = ()

    @property
    def stages(self) -> tuple[EncoderStage, ...]:
        """The stages of the cascade, fastest first."""
        return get_encoder_stages(self.name)

    @property
    def backbone_names(self) -> list[str]:
        return [name for stage in self.stages for name in stage.backbone_names]

    @property
    def weights(self) -> ViewWeights:
        """The prior weight of every view."""
        return self.stages[-1].weights

    def get_required_backbones(self, views: Iterable[str]) -> list[tuple[str, ...]]:
        """Return the backbone names of each stage that must run to compute `views`."""
        remaining_views = set(views)
        groups = []
        for stage in self.stages:
            if remaining_views & stage.weights.keys():
                groups.append(stage.backbone_names)
            remaining_views -= stage.weights.keys()
        if PIXEL_VIEW in remaining_views:
            groups.append((PIXEL_VIEW,))
        return groups


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """The settings of the current process, which are never saved with a model."""

    device: str = "auto"
    use_cache: bool = True


@dataclass(frozen=True)
class Encoder(RuntimeOptions, EncoderSpec):
    """An `EncoderSpec` with `RuntimeOptions`, which loads its backbones on demand."""

    _: KW_ONLY
    _loaded_backbones: dict[str, LoadedBackbone] = field(
        default_factory=dict, compare=False, repr=False
    )

    def __post_init__(self) -> None:
        check_device_name(self.device)
        require(
            self.precision in PRECISIONS,
            f"precision must be auto or float32, not '{self.precision}'.",
        )

    def __getstate__(self) -> dict[str, Any]:
        """Omit the loaded backbones, so that a fitted estimator can be copied and pickled."""
        return vars(replace(self, _loaded_backbones={}))

    @classmethod
    def from_name(
        cls, name: str | Path, device: str = "auto", precision: str = "auto", use_cache: bool = True
    ) -> Self:
        """Create an encoder from a preset, a timm model name, a weights directory or a run."""
        encoder = cls(
            resolve_encoder(str(name)), precision=precision, device=device, use_cache=use_cache
        )
        if not is_run_name(encoder.name):
            return encoder
        run = Path(encoder.name)
        resolved_name, depth_scale = _call_run_adapter("resolve-run-encoder", run)
        return replace(encoder, name=resolved_name, run=run, depth_scale=depth_scale)

    def with_depth_scale(self, examples: Sequence[Any]) -> Self:
        """Return this encoder with `depth_scale` fitted to `examples`, unless it is already set."""
        if self.depth_scale.is_fitted:
            return self
        return replace(self, depth_scale=fit_depth_scale(examples))

    def with_example_statistics(self, examples: Sequence[Any]) -> Self:
        """Return this encoder with `depth_scale` and a run's `statistics` fitted to `examples`."""
        scaled = self.with_depth_scale(examples)
        if not is_run_name(self.name):
            return scaled
        statistics = _call_run_adapter(
            "compute-run-statistics", self.run, examples, scaled.depth_scale
        )
        return replace(scaled, statistics=statistics, _loaded_backbones={})

    def with_path(self, path: str | Path) -> Self:
        """Return a saved model's encoder with its weights directory moved to `path`."""
        name = resolve_encoder(str(path))
        require(
            name == self.name or not (name in PRESET_STAGES or self.name in PRESET_STAGES),
            f"This model was fitted with another encoder than {path}, which cannot be replaced. "
            "For a saved model, `encoder` only sets the new path of a moved encoder directory.",
        )
        return replace(self, name=name, _loaded_backbones={})

    def load_backbone(self, name: str) -> LoadedBackbone:
        """Load the backbone `name`, once. For `PIXEL_VIEW`, it outputs a run's normalized input."""
        if name not in self._loaded_backbones:
            if name == PIXEL_VIEW:
                backend = _call_run_adapter("open-run-pixels", Path(self.name))
                preprocessing = backend.preprocessing
            else:
                backend = self._open_backend(name, bool(self.records))
                preprocessing = self._resolve_preprocessing(name, backend)
            self._loaded_backbones[name] = LoadedBackbone(backend, preprocessing)
        return self._loaded_backbones[name]

    def with_records(self) -> Self:
        """Return this encoder with `records` set, as a saved model requires."""
        if self.records:
            return self
        records = []
        for name in self.backbone_names:
            # Building a run's graph now means that the first `predict` does not import torch.
            backend = (
                self._open_backend(name, True)
                if is_run_name(name)
                else self.load_backbone(name).backend
            )
            records.append(BackboneRecord(backend.weights_digest, backend.preprocessing))
        return replace(self, records=tuple(records))

    def with_onnx_backends(self) -> Self:
        """Return this encoder on the CPU and with `records`, so that all backends are ONNX."""
        return replace(self.with_records(), device="cpu", _loaded_backbones={})

    def _open_backend(self, name: str, as_graph: bool) -> InferenceBackend:
        if not is_run_name(name):
            return open_backend(name, self.device, self.precision)
        run = Path(name)
        if as_graph and not selects_gpu(self.device):
            return open_or_build_graph(
                get_graph_path(compute_backbone_digest(run, self.statistics), "float32"),
                lambda: _call_run_adapter("load-run-backbone", run, self.statistics),
                "float32",
            )
        return _call_run_adapter("open-run-backend", run, self.statistics, self.device)

    def _resolve_preprocessing(self, name: str, backend: InferenceBackend) -> Preprocessing:
        """Return the recorded preprocessing, if any, after checking that `backend` matches it."""
        actual = backend.preprocessing
        if not self.records:
            return actual
        record = self.records[self.backbone_names.index(name)]
        expected = record.preprocessing
        has_same_input = (
            actual.size == expected.size
            and actual.mean == expected.mean
            and actual.std == expected.std
        )
        if backend.weights_digest != record.weights or not has_same_input:
            raise InputError(
                f"The weights or preprocessing of {name} differ from those that this model was "
                "fitted with, so its predictions would be wrong. Restore that encoder and run "
                "`handful cache clear`, or fit the model again."
            )
        return expected


def is_run_name(name: str) -> bool:
    """Return whether the encoder name `name` is the directory of a training run."""
    return is_directory_name(name) and is_run_directory(Path(name))


def compute_backbone_digest(run: Path, statistics: bytes) -> str:
    """Return the digest of a run's backbone and its batch normalization `statistics`."""
    digest = compute_directory_digest(run)
    return hashlib.sha256(digest.encode() + statistics).hexdigest() if statistics else digest


def _call_run_adapter(function_name: str, *arguments: Any) -> Any:
    require_research("A training run as the encoder")
    return BACKEND_FUNCTIONS[function_name].load()(*arguments)
