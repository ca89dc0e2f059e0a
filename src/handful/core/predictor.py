"""The `Predictor` protocol, which every kind of model implements.

A new kind is one class that implements it and one entry in `registry.PREDICTORS`, before the more
general kinds. The commands, the estimator, the report, the labelling page, `export` and Ray use
only this protocol.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from numpy.typing import NDArray

from handful.core.arrays import FloatArray
from handful.core.class_descriptions import ClassDescriptions
from handful.core.examples import EncodedExamples
from handful.core.forward import ForwardContext, ForwardOutputs, PatchScorer
from handful.core.head import Head, HeadTraits
from handful.core.predictions import PredictionBatch
from handful.core.report import CrossValidationReport
from handful.core.state import InconsistentModelError, PredictorState
from handful.encoders.encoder import Encoder
from handful.encoders.features import ViewWeights
from handful.registry import PREDICTORS


@dataclass(frozen=True)
class PredictorInfo:
    """The static properties of a fitted predictor.

    Attributes:
        classes: In the order of the probabilities. Some may have no example.
        first_stage_views: The views that are cheapest to compute, with their prior weights.
        similarity_weights: The weights of those views in finding similar images.
        traits: Those of its head.
        has_confidence: Whether its probabilities are calibrated, and so may be reported.
        calibration_count: The number of out-of-fold examples that calibrated them.
        descriptions: The classes' texts and embeddings, if it uses them.
        good_class: The class whose images pass; None if it gives no verdicts.
        false_positive_rate: The fraction of good images that it should reject.
    """

    classes: NDArray[Any]
    first_stage_views: ViewWeights
    similarity_weights: ViewWeights
    traits: HeadTraits = field(default_factory=HeadTraits)
    has_confidence: bool = False
    calibration_count: int = 0
    descriptions: ClassDescriptions | None = None
    good_class: Any = None
    false_positive_rate: float | None = None


class Diagnostic(NamedTuple):
    """A fact about a fitted predictor. `outputs.diagnostics` has a message for each `code`."""

    code: str
    values: Mapping[str, Any] = {}


@dataclass(frozen=True)
class FitRequest:
    """The inputs of a fit, which also select the kind of predictor.

    Attributes:
        encoder: None for a feature matrix.
        stage_priors: For each stage of the encoder, its views and their prior weights.
        negatives: Examples of none of the classes.
        descriptions: Every class's text, if class names are used.
        attribute_classes: The classes of an attribute table, if `head` predicts from one.
        good_class: The class that the user named as good, if any.
        images: New examples by content identifier, since they may have no files.
        previous: The predictor that this fit replaces, whose intermediate results may be reused.
    """

    encoder: Encoder | None
    stage_priors: Sequence[ViewWeights]
    head: Head
    examples: EncodedExamples
    negatives: EncodedExamples | None = None
    descriptions: ClassDescriptions | None = None
    attribute_classes: NDArray[Any] | None = None
    good_class: Any = None
    images: Mapping[bytes, Any] = field(default_factory=dict)
    previous: "Predictor | None" = None

    @property
    def classes(self) -> NDArray[Any]:
        return self.descriptions.classes if self.descriptions else self.examples.classes


class Predictor(Protocol):
    """Maps images to class probabilities, a novelty score and the flag `unknown`.

    Implementations are immutable. They subclass this protocol to inherit the default methods.
    """

    @classmethod
    def supports_request(cls, request: FitRequest) -> bool: ...

    @classmethod
    def fit(cls, request: FitRequest) -> tuple[Self, CrossValidationReport]: ...

    @classmethod
    def supports_state(cls, state: PredictorState) -> bool: ...

    @classmethod
    def from_state(
        cls,
        state: PredictorState,
        classes: NDArray[Any],
        examples: EncodedExamples,
        negatives: EncodedExamples | None,
    ) -> Self:
        """Restore a predictor from the result of `get_state` and the model's stored examples."""

    def get_state(self) -> PredictorState: ...

    @property
    def info(self) -> PredictorInfo: ...

    def forward(self, context: ForwardContext) -> ForwardOutputs:
        """Compute the outputs on numpy, or record them in an ONNX graph."""

    def get_diagnostics(self, examples: EncodedExamples) -> list[Diagnostic]:
        return []

    @property
    def patch_scorer(self) -> PatchScorer | None:
        """The scorer whose results `forward` requests, if any."""
        return None

    @property
    def acquisition_predictor(self) -> "Predictor | None":
        """The component whose uncertainty guides active learning; None if there is none."""
        return self

    def compute_certainty(self, batch: PredictionBatch) -> FloatArray:
        """Return a value for each row that is lowest where the prediction most needs checking."""
        return batch.confidences

    def keeps_good_class(self, class_count: int) -> bool:
        """Return whether a refit to `class_count` classes keeps `info.good_class` as good."""
        return False

    def with_false_positive_rate(self, rate: float) -> Self:
        """Return a copy that rejects this fraction of good images, if there is a good class."""
        return self

    def map_encoders(self, transform: Callable[[Encoder], Encoder]) -> Self:
        """Return a copy with `transform` applied to each encoder that the predictor holds."""
        return self


def fit_predictor(request: FitRequest) -> tuple[Predictor, CrossValidationReport]:
    """Fit the first registered kind of predictor that supports `request`."""
    kinds = (entry.load() for entry in PREDICTORS.values())
    return next(kind for kind in kinds if kind.supports_request(request)).fit(request)


def restore_predictor(
    state: PredictorState,
    classes: NDArray[Any],
    examples: EncodedExamples,
    negatives: EncodedExamples | None,
) -> Predictor:
    """Restore the first registered kind of predictor that supports `state`."""
    for entry in PREDICTORS.values():
        if (kind := entry.load()).supports_state(state):
            return kind.from_state(state, classes, examples, negatives)
    raise InconsistentModelError("it describes no predictor")
