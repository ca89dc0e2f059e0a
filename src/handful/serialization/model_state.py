"""Converts between a model and its stored form: a manifest and named arrays."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from handful.core.examples import NEGATIVE_LABEL, EncodedExamples
from handful.core.predictor import restore_predictor
from handful.core.report import CrossValidationReport, LabelIssue
from handful.core.state import (
    InconsistentModelError,
    NamedArrays,
    PredictorState,
    StoredNetwork,
    add_prefix,
    convert_to_byte_array,
    encode_struct,
    select_prefix,
)
from handful.data.images.depth import DepthScale
from handful.encoders.encoder import Encoder
from handful.encoders.features import ImageFeatures
from handful.model import Model
from handful.registry import MethodChoice
from handful.serialization.manifest import (
    StoredDepthScale,
    StoredEncoder,
    StoredModel,
    StoredReport,
)
from handful.serialization.migrations import RawManifest

_NEGATIVES_PREFIX = "negatives/"


def serialize_model(model: Model, directory: Path) -> tuple[RawManifest, NamedArrays]:
    """Return the manifest and the arrays. Paths are relative to `directory`, so both can move."""
    classes = model.classes.tolist()
    arrays, stored_names = _store_examples(model.examples, directory)
    if model.negatives:
        arrays |= add_prefix(_NEGATIVES_PREFIX, _store_examples(model.negatives, directory)[0])
    encoder = model.encoder.with_records() if model.encoder else None
    if encoder and encoder.statistics:
        arrays["statistics"] = convert_to_byte_array(encoder.statistics)
    stored = StoredModel(
        classes=classes,
        method=model.method.text,
        encoder=_store_encoder(encoder, directory) if encoder else None,
        report=_store_report(model.report, stored_names),
        class_aliases={name: classes.index(label) for name, label in model.class_aliases.items()},
        feature_names=model.feature_names,
    )
    state = model.predictor.get_state()
    return encode_struct(stored) | state.fields, arrays | state.arrays


def deserialize_model(manifest: RawManifest, arrays: NamedArrays, directory: Path) -> Model:
    stored = msgspec.convert(manifest, StoredModel)
    classes = np.array(stored.classes)
    example_classes = classes[arrays.get("names/has_examples", slice(None))]
    stored_class_count = arrays["ids"].max(initial=-1) + 1
    if len(set(classes)) != len(classes) or len(example_classes) != stored_class_count:
        raise InconsistentModelError("its classes do not match its arrays")
    examples, paths = _restore_examples(arrays, example_classes, directory)
    negatives = None
    if negative_arrays := select_prefix(_NEGATIVES_PREFIX, arrays):
        negatives, _ = _restore_examples(negative_arrays, np.array([NEGATIVE_LABEL]), directory)
    labels = classes.tolist()
    return Model(
        encoder=_restore_encoder(stored.encoder, arrays, directory) if stored.encoder else None,
        method=MethodChoice.from_string(stored.method),
        predictor=restore_predictor(PredictorState(manifest, arrays), classes, examples, negatives),
        report=_restore_report(stored.report, paths),
        examples=examples,
        negatives=negatives,
        class_aliases={name: labels[index] for name, index in stored.class_aliases.items()},
        feature_names=stored.feature_names,
    )


def _store_examples(
    examples: EncodedExamples, directory: Path
) -> tuple[NamedArrays, dict[str, str]]:
    """Return the arrays, and the stored form of each example's name."""
    stored_names = {name: name for name in examples.names}
    stored_names |= {path: _make_relative(path, directory) for path in examples.paths}
    origins = json.dumps([[stored_names[name] for name in examples.names], examples.digests])
    arrays = add_prefix("views/", examples.features.views)
    arrays |= add_prefix("content_ids/", examples.features.content_ids)
    arrays["ids"] = examples.class_indices.astype(np.int64)
    arrays["origins"] = convert_to_byte_array(origins.encode())
    return arrays, stored_names


def _restore_examples(
    arrays: NamedArrays, classes: NDArray[Any], directory: Path
) -> tuple[EncodedExamples, dict[str, str]]:
    """Return the examples, and the path that each stored name stands for."""
    stored_names, digests = json.loads(arrays["origins"].tobytes())
    # As in `_make_relative`, symbolic links stay unresolved.
    paths = {
        name: os.path.normpath(directory.absolute() / name) if digest else name
        for name, digest in zip(stored_names, digests, strict=True)
    }
    features = ImageFeatures(select_prefix("views/", arrays), select_prefix("content_ids/", arrays))
    names = [paths[name] for name in stored_names]
    return EncodedExamples(features, classes[arrays["ids"]], names, digests), paths


def _store_encoder(encoder: Encoder, directory: Path) -> StoredEncoder:
    scale = encoder.depth_scale
    is_directory = Path(encoder.name).is_absolute()
    return StoredEncoder(
        name=encoder.name,
        precision=encoder.precision,
        depth_scale=StoredDepthScale(scale.integers, scale.floats, scale.sensor_bits),
        networks=tuple(map(StoredNetwork.from_record, encoder.records)),
        relative_path=_make_relative(encoder.name, directory) if is_directory else None,
    )


def _restore_encoder(stored: StoredEncoder, arrays: NamedArrays, directory: Path) -> Encoder:
    name, scale = stored.name, stored.depth_scale
    if stored.relative_path and (path := directory / stored.relative_path).is_dir():
        name = str(path.resolve())  # The encoder may have moved together with the model.
    return Encoder(
        name,
        precision=stored.precision,
        depth_scale=DepthScale(scale.integers, scale.floats, scale.sensor_bits),
        statistics=bytes(arrays.get("statistics", b"")),
        records=tuple(network.to_record() for network in stored.networks),
    )


def _store_report(report: CrossValidationReport, stored_names: Mapping[str, str]) -> StoredReport:
    suspects = [(stored_names[issue.example], *issue[1:]) for issue in report.suspects]
    fields: dict[str, Any] = {**vars(report), "suspects": suspects}
    return StoredReport(**fields)


def _restore_report(stored: StoredReport, paths: Mapping[str, str]) -> CrossValidationReport:
    suspects = [LabelIssue(paths[suspect[0]], *suspect[1:]) for suspect in stored.suspects]
    fields: dict[str, Any] = {**msgspec.structs.asdict(stored), "suspects": suspects}
    return CrossValidationReport(**fields)


def _make_relative(path: str, directory: Path) -> str:
    try:
        return os.path.relpath(path, directory).replace(os.sep, "/")
    except ValueError:  # The path is on another drive.
        return Path(path).absolute().as_posix()
