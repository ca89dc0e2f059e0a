"""The interfaces of the forward pass, which is written once for numpy and for ONNX.

A predictor's `forward` requests its inputs from a `ForwardContext` and combines them with `xp`
operations. `core.inference.ArrayContext` computes arrays; `export.graph_context.GraphContext`
records an ONNX graph. An exported model therefore cannot differ from `predict`.

Shapes: n images, N classes.
"""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from handful.core.arrays import BoolArray, FloatArray, Tensor, ViewTensors, softmax
from handful.data.images.preprocessing import Preprocessing
from handful.encoders.features import Features, ViewWeights
from handful.utils.errors import UnreadableImage


class ForwardOutputs(NamedTuple):
    """The result of a predictor's or a cascade's forward pass.

    Attributes:
        probabilities: [n, N].
        novelty: [n, 1]; higher for an image that is less like the examples.
        unknown: [n, 1]; 1.0 for an image of none of the classes, else 0.0.
        prediction_sets: [n, N], on numpy only. If None, they are derived from `probabilities`.
    """

    probabilities: Tensor
    novelty: Tensor
    unknown: Tensor
    prediction_sets: Tensor | None = None


class StageScores(NamedTuple):
    """The result of one stage of a cascade.

    Attributes:
        logits: [n, N], calibrated if the stage can be.
        novelty: [n, 1].
        exit_margin: [n, 1]; positive where later stages are skipped. None for the last stage.
        set_logits: The calibrated logits for prediction sets, if those differ from `logits`.
    """

    logits: Tensor
    novelty: Tensor
    exit_margin: Tensor | None = None
    set_logits: Tensor | None = None

    def to_outputs(self, xp: ModuleType, novelty_threshold: float) -> ForwardOutputs:
        unknown = xp.where(novelty_threshold - self.novelty < 0, 1.0, 0.0)
        return ForwardOutputs(softmax(self.logits, xp), self.novelty, unknown)


class Stage(Protocol):
    """One step of a cascade: a scorer over some of the encoder's views."""

    @property
    def class_count(self) -> int: ...

    @property
    def view_priors(self) -> ViewWeights:
        """The views that the stage scores, with their weights before any example was seen."""

    @property
    def similarity_weights(self) -> ViewWeights:
        """The fitted view weights, which also define which images are similar."""

    @property
    def novelty_threshold(self) -> float:
        """The novelty above which an image is unknown."""

    @property
    def required_views(self) -> list[str]:
        return list(self.view_priors)

    @property
    def needs_all_rows(self) -> bool:
        """Whether `compute_scores` must get all images in one call."""
        return False

    def compute_scores(self, xp: ModuleType, views: ViewTensors) -> StageScores: ...

    def compute_prediction_sets(self, probabilities: FloatArray, coverage: float) -> BoolArray:
        """Return a mask [n, N] of the classes that cannot be ruled out."""


type Cascade = Sequence[Stage]


class PatchScore(NamedTuple):
    """One image's anomaly score from its patches, and its heat map with values from 0 to 1."""

    score: float
    heat_map: Features


# Takes a function that encodes an image's patches, a key of its settings, and the image. Returns
# the function's result, possibly from a cache.
type PatchLoader = Callable[[Callable[[Any], Any], object, Any], Any]


class PatchScorer(Protocol):
    """Scores images from their pixels, since patch features are too large to keep for a batch."""

    @property
    def score_version(self) -> object:
        """An object that is replaced whenever earlier scores become invalid."""

    @property
    def tile_preprocessing(self) -> Preprocessing: ...

    @property
    def input_size(self) -> tuple[int, int]:
        """The height and width in pixels that `record_patch_score` takes."""

    def compute_patch_scores(
        self, images: Sequence[Any], load_patches: PatchLoader | None = None
    ) -> Iterator[PatchScore | UnreadableImage]: ...

    def record_patch_score(self, image: Tensor) -> Tensor:
        """Record the score [1, 1] of uint8 pixels [height, width, 3] in an ONNX graph."""


class ForwardContext(Protocol):
    """Supplies a forward pass with its inputs, computing each only when it is requested."""

    @property
    def xp(self) -> ModuleType: ...

    def map_views(self, names: ViewWeights, function: Callable[[ViewTensors], Tensor]) -> Tensor:
        """Return `function(views)` [n, 1], for a row-wise function of the named views."""

    def get_patch_scores(self, scorer: PatchScorer) -> Tensor:
        """Return the scores [n, 1] of the predictor's `patch_scorer`."""

    def run_cascades(self, cascades: Sequence[Cascade]) -> list[ForwardOutputs]:
        """Return each cascade's outputs. A later stage runs only where no earlier one exits."""
