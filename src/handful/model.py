"""A model: an encoder, a fitted predictor, the decision options, and the examples."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from handful.core.class_aliases import ClassAliases
from handful.core.class_descriptions import ClassDescriptions
from handful.core.decision_rule import DecisionRule, check_false_positive_rate, resolve_costs
from handful.core.example_lookup import ExampleLookup
from handful.core.examples import EncodedExamples
from handful.core.forward import PatchScore
from handful.core.head import HeadTraits
from handful.core.inference import run_predictor
from handful.core.predictions import DEFAULT_COVERAGE, PredictionBatch
from handful.core.predictor import Predictor
from handful.core.report import CrossValidationReport
from handful.encoders.encoder import Encoder
from handful.encoders.features import FeatureSource
from handful.registry import MethodChoice

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """An immutable fitted model. `pipeline` fits and edits it, and `serialization` stores it.

    Attributes:
        encoder: None if the model takes a feature matrix.
        negatives: Examples of none of the classes, if there are any.
        device: Where a method that needs torch is fitted.
        class_aliases: The current label of each renamed class, by its former name.
        feature_names: The columns of the data frame of features that it was fitted on, if any.
        costs: The cost of missing a class, where it is not 1. Costs are not saved.
    """

    encoder: Encoder | None
    method: MethodChoice
    predictor: Predictor
    report: CrossValidationReport
    examples: EncodedExamples
    negatives: EncodedExamples | None = None
    device: str = "auto"
    class_aliases: ClassAliases = field(default_factory=dict)
    feature_names: tuple[str, ...] = ()
    costs: Mapping[Any, float] = field(default_factory=dict)

    @property
    def classes(self) -> NDArray[Any]:
        return self.predictor.info.classes

    @property
    def traits(self) -> HeadTraits:
        return self.predictor.info.traits

    @property
    def descriptions(self) -> ClassDescriptions | None:
        """The classes' texts, if the model uses class names."""
        return self.predictor.info.descriptions

    @property
    def good_class(self) -> Any:
        """The class whose images pass; None if the model gives no verdicts."""
        return self.predictor.info.good_class

    @property
    def supports_cross_validation(self) -> bool:
        """Whether there are several classes, each with examples."""
        return len(self.examples.classes) == len(self.classes) > 1

    @cached_property
    def decision_rule(self) -> DecisionRule:
        has_confidence = self.predictor.info.has_confidence
        return DecisionRule.from_costs(self.classes, self.costs, self.good_class, has_confidence)

    @cached_property
    def example_lookup(self) -> ExampleLookup:
        view = min(self.predictor.info.first_stage_views)  # Every image gets this one anyway.
        return ExampleLookup.from_examples(view, self.classes, self.examples, self.negatives)

    def predict(
        self,
        features: FeatureSource,
        patch_scores: Mapping[int, PatchScore] | None = None,
        coverage: float = DEFAULT_COVERAGE,
        digests: Mapping[int, str] | None = None,
    ) -> PredictionBatch:
        """Predict every row of `features`. An image that is an example gets its own label.

        Args:
            patch_scores: By row, from the predictor's `patch_scorer`, if it has one.
            digests: By row, the `compute_example_digest` of any files.
        """
        batch = run_predictor(self.predictor, features, patch_scores, coverage, self.costs)
        rows = np.flatnonzero(batch.scored)
        if len(self.classes) == 1 and not self.negatives:
            # Only an unknown row can change, and looking up the others may need an encoder pass.
            rows = np.setdiff1d(rows[batch.unknown[rows]], list(digests or ())).astype(np.intp)
        return batch.with_example_labels(self.example_lookup.find_classes(features, rows, digests))

    def with_decision_options(
        self, costs: Mapping[Any, float] | None = None, false_positive_rate: float | None = None
    ) -> Self:
        """Return a copy with these class costs, and with this rate unless it is None."""
        check_false_positive_rate(false_positive_rate, has_good_class=self.good_class is not None)
        costs = resolve_costs(costs, self.classes.tolist()) if costs else {}
        if costs and len(self.classes) == 1 and costs != self.costs:
            logger.warning(
                "With one class a cost has no effect. `false_alarms` sets the threshold."
            )
        model = self if costs == self.costs else replace(self, costs=costs)
        if false_positive_rate in (None, self.predictor.info.false_positive_rate):
            return model
        assert false_positive_rate is not None
        return replace(
            model, predictor=self.predictor.with_false_positive_rate(false_positive_rate)
        )

    def with_accuracy_estimate(self, accuracy: float, interval: tuple[float, float]) -> Self:
        """Replace the cross-validated accuracy in the report, until the next refit."""
        return replace(self, report=replace(self.report, accuracy=accuracy, interval=interval))

    def with_encoder(self, encoder: Encoder) -> Self:
        """Return a copy with `encoder`, whose device and depth scale the predictor's also take."""
        predictor = self.predictor.map_encoders(
            lambda other: replace(other, device=encoder.device, depth_scale=encoder.depth_scale)
        )
        return replace(self, encoder=encoder, predictor=predictor)

    def map_encoders(self, transform: Callable[[Encoder], Encoder]) -> Self:
        """Return a copy with `transform` applied to its encoder and to the predictor's."""
        encoder = transform(self.encoder) if self.encoder else None
        return replace(self, encoder=encoder, predictor=self.predictor.map_encoders(transform))
