"""The stored form of an anomaly detector."""

from typing import Annotated, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct

from handful.anomaly.defects import DefectExamples
from handful.anomaly.detector import AnomalyDetector
from handful.anomaly.gaussian import PatchGaussian
from handful.anomaly.memory_bank import MemoryBank
from handful.anomaly.patch_store import PatchStore
from handful.anomaly.patches import PATCH_NETWORK, PatchEncoder
from handful.anomaly.scoring import HeldOutAnomalyScores
from handful.anomaly.threshold import AnomalyThreshold
from handful.core.state import (
    NamedArrays,
    PredictorState,
    StoredNetwork,
    encode_struct,
    select_prefix,
)
from handful.encoders.encoder import Encoder

# The detector's key in the manifest, and the prefix of its arrays.
DETECTOR_STATE = ("inspector", "inspector/")

type TileCount = Annotated[int, Meta(ge=1, le=100)]


class StoredThreshold(Struct):
    value: float = msgspec.field(name="height")
    mean: float = msgspec.field(name="usual")
    relative_std: float = msgspec.field(name="spread")

    @classmethod
    def from_threshold(cls, threshold: AnomalyThreshold) -> Self:
        return cls(threshold.value, threshold.mean, threshold.relative_std)

    def to_threshold(self) -> AnomalyThreshold:
        return AnomalyThreshold(self.value, self.mean, self.relative_std)


class StoredDetector(Struct):
    """The scalars of an `AnomalyDetector`, and its good class.

    Attributes:
        complete_count: How many of the examples in its arrays have all their patches.
        is_explicit: The user named the good class.
    """

    good_index: Annotated[int, Meta(ge=0)] = msgspec.field(name="good")
    network: StoredNetwork
    precision: str
    tiles_per_side: TileCount = msgspec.field(name="across")
    example_grid: tuple[TileCount, TileCount] = msgspec.field(name="usual_grid")
    complete_count: Annotated[int, Meta(ge=1)] = msgspec.field(name="complete")
    view_weights: dict[str, float] = msgspec.field(name="weights")
    global_weight: Annotated[float, Meta(ge=0, le=1)] = msgspec.field(name="whole_share")
    held_out: tuple[list[float], list[float], list[int]] = msgspec.field(name="held")
    false_positive_rate: Annotated[float, Meta(gt=0, lt=0.5)] = msgspec.field(name="false_alarms")
    threshold: StoredThreshold = msgspec.field(name="bar")
    patch_threshold: StoredThreshold = msgspec.field(name="patch_bar")
    is_explicit: bool = False
    defect_scores: tuple[float, ...] = ()


def store_detector(detector: AnomalyDetector, good_index: int, is_explicit: bool) -> PredictorState:
    patch_encoder, store, held_out = detector.patch_encoder, detector.store, detector.held_out
    stored = StoredDetector(
        good_index=good_index,
        network=StoredNetwork.from_record(patch_encoder.encoder.records[0]),
        precision=patch_encoder.encoder.precision,
        tiles_per_side=patch_encoder.tiles_per_side,
        example_grid=patch_encoder.example_grid,
        complete_count=len(store.complete),
        view_weights=dict(detector.view_weights),
        global_weight=detector.global_weight,
        held_out=(held_out.combined, held_out.patch_scores, held_out.rows),
        false_positive_rate=detector.false_positive_rate,
        threshold=StoredThreshold.from_threshold(detector.threshold),
        patch_threshold=StoredThreshold.from_threshold(detector.patch_threshold),
        is_explicit=is_explicit,
        defect_scores=tuple(detector.defects.scores),
    )
    arrays: NamedArrays = {
        "fingerprints": np.array(
            [list(key) for key in (*store.complete, *store.partial)], np.uint8
        ),
        "patch_counts": np.array([len(patches) for patches in store.example_patches], np.int64),
        "patches": store.concatenate_patches(),
        "bank_rows": detector.bank_rows.astype(np.int64),
        "wholes": detector.global_features,
    }
    if gaussian := detector.bank.gaussian:
        arrays |= {"gaussian_mean": gaussian.mean, "gaussian_whitening": gaussian.whitening}
    arrays |= {f"defects/{key.hex()}": patches for key, patches in detector.defects.patches.items()}
    return PredictorState(encode_struct(stored), arrays).nest(*DETECTOR_STATE)


def restore_detector(state: PredictorState) -> tuple[AnomalyDetector, int, bool]:
    """Return the arguments of `store_detector`."""
    state = state.get_nested(*DETECTOR_STATE)
    stored, arrays = msgspec.convert(state.fields, StoredDetector), state.arrays
    patches, bank_rows = arrays["patches"], arrays["bank_rows"]
    keys = [row.tobytes() for row in arrays["fingerprints"]]
    entries = list(zip(keys, np.split(patches, arrays["patch_counts"].cumsum()[:-1]), strict=True))
    records = (stored.network.to_record(),)
    encoder = Encoder(PATCH_NETWORK, precision=stored.precision, records=records)
    defect_patches = {
        bytes.fromhex(name): array for name, array in select_prefix("defects/", arrays).items()
    }
    gaussian = None
    if "gaussian_mean" in arrays:
        gaussian = PatchGaussian(arrays["gaussian_mean"], arrays["gaussian_whitening"])
    complete_count = stored.complete_count
    detector = AnomalyDetector(
        patch_encoder=PatchEncoder(encoder, stored.tiles_per_side, stored.example_grid),
        store=PatchStore(dict(entries[:complete_count]), dict(entries[complete_count:])),
        bank_rows=bank_rows,
        bank=MemoryBank(patches[bank_rows], gaussian),
        view_weights=stored.view_weights,
        global_features=arrays["wholes"],
        global_weight=stored.global_weight,
        held_out=HeldOutAnomalyScores(*stored.held_out),
        false_positive_rate=stored.false_positive_rate,
        threshold=stored.threshold.to_threshold(),
        patch_threshold=stored.patch_threshold.to_threshold(),
        defects=DefectExamples(defect_patches, stored.defect_scores),
    )
    return detector, stored.good_index, stored.is_explicit
