"""The stored form of a cascade's stages."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from handful.classification.calibration import Calibration
from handful.classification.early_exit import EarlyExitRule
from handful.classification.feature_lifting import FeatureLift
from handful.classification.stage import HeadStage
from handful.core.examples import EncodedExamples
from handful.core.state import (
    FiniteFloat,
    InconsistentModelError,
    NamedArrays,
    PositiveFloat,
    PredictorState,
    add_prefix,
    convert_to_byte_array,
    encode_struct,
    select_prefix,
)
from handful.heads.kernel_ridge import FittedKernelRidge
from handful.heads.onnx_head import OnnxHead
from handful.heads.solvers.kernel import KernelSolution
from handful.heads.view_regressor import ViewRegressor

# The array names of the fields of `KernelSolution`, in order.
_SOLUTION_ARRAYS = ("origin", "removed", "keys", "coefficients", "bias", "baseline")


class StoredView(Struct):
    weight: PositiveFloat
    mean_similarity: FiniteFloat


class StoredStage(Struct):
    """The scalars of a `HeadStage`. `views` has those of `prior` that have a positive weight."""

    prior: Annotated[dict[str, PositiveFloat], Meta(min_length=1)]
    views: Annotated[dict[str, StoredView], Meta(min_length=1)]
    scale: PositiveFloat
    gain: PositiveFloat
    margin_exponent: FiniteFloat = msgspec.field(name="flattening")
    mean_margin: PositiveFloat = msgspec.field(name="usual_lead")
    threshold: FiniteFloat
    min_exit_margin: FiniteFloat | None = msgspec.field(default=None, name="least_lead")


class StoredCascade(Struct):
    stages: list[StoredStage]  # Empty with class names alone
    lift_std: PositiveFloat | None = msgspec.field(default=None, name="lift_spread")


def store_stages(stages: Sequence[HeadStage]) -> PredictorState:
    arrays: NamedArrays = {}
    for index, stage in enumerate(stages):
        arrays |= _collect_stage_arrays(stage, index)
    lift = stages[0].lift if stages else None
    if lift:
        arrays["lift_centre"] = lift.mean
    stored = StoredCascade([_store_stage(stage) for stage in stages], lift.std if lift else None)
    return PredictorState(encode_struct(stored), arrays)


def restore_stages(state: PredictorState, examples: EncodedExamples) -> list[HeadStage]:
    stored = msgspec.convert(state.fields, StoredCascade)
    example_views = examples.features.views.keys()
    if not all(
        stage.views.keys() <= stage.prior.keys() <= example_views for stage in stored.stages
    ):
        raise InconsistentModelError("its views do not match its arrays")
    if examples and (not stored.stages or stored.stages[-1].min_exit_margin is not None):
        raise InconsistentModelError("its last stage is missing")
    lift = FeatureLift(state.arrays["lift_centre"], stored.lift_std) if stored.lift_std else None
    return [
        _restore_stage(stage, index, state.arrays, lift)
        for index, stage in enumerate(stored.stages)
    ]


def _store_stage(stage: HeadStage) -> StoredStage:
    reference, calibration = stage.reference, stage.calibration
    return StoredStage(
        prior=dict(stage.prior),
        views={
            view: StoredView(weight, reference.regressors[view].mean_similarity)
            for view, weight in reference.weights.items()
        },
        scale=reference.scale,
        gain=calibration.gain,
        margin_exponent=calibration.margin_exponent,
        mean_margin=calibration.mean_margin,
        threshold=stage.threshold,
        min_exit_margin=stage.exit_rule.min_margin if stage.exit_rule else None,
    )


def _collect_stage_arrays(stage: HeadStage, index: int) -> NamedArrays:
    """Name the stage's arrays. Stages share the regressors of the views that they both use."""
    stage_arrays = {"own_probabilities": np.array(stage.calibration.true_class_probabilities)}
    if stage.head:
        graph = OnnxHead.from_head(stage.head, tuple(stage.prior)).graph
        stage_arrays["head_graph"] = convert_to_byte_array(graph)
    arrays = add_prefix(f"stages/{index}/", stage_arrays)
    for view, regressor in stage.reference.regressors.items():
        solution = dict(zip(_SOLUTION_ARRAYS, regressor.solution, strict=True))
        arrays |= add_prefix(f"fits/{view}/", {**solution, "prototypes": regressor.prototypes})
    return arrays


def _restore_stage(
    stored: StoredStage, index: int, arrays: NamedArrays, lift: FeatureLift | None
) -> HeadStage:
    regressors = {}
    for view, stored_view in stored.views.items():
        view_arrays = select_prefix(f"fits/{view}/", arrays)
        solution = KernelSolution(*(view_arrays[name] for name in _SOLUTION_ARRAYS))
        prototypes = view_arrays["prototypes"]
        regressors[view] = ViewRegressor(solution, prototypes, stored_view.mean_similarity)
    weights = {view: stored_view.weight for view, stored_view in stored.views.items()}
    stage_arrays = select_prefix(f"stages/{index}/", arrays)
    probabilities = tuple(stage_arrays["own_probabilities"].tolist())
    head = None
    if "head_graph" in stage_arrays:
        head = OnnxHead(stage_arrays["head_graph"].tobytes(), tuple(stored.prior))
    exit_margin = stored.min_exit_margin
    return HeadStage(
        prior=stored.prior,
        reference=FittedKernelRidge(regressors, weights, stored.scale),
        threshold=stored.threshold,
        calibration=Calibration(
            stored.gain, stored.margin_exponent, stored.mean_margin, probabilities
        ),
        head=head,
        exit_rule=None if exit_margin is None else EarlyExitRule(exit_margin),
        lift=lift,
    )
