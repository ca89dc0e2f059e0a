"""A zero-shot head over all classes of an attribute table, with or without examples."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from handful.core.arrays import FloatArray
from handful.core.head import HeadTraits, TrainingSet
from handful.data.tabular.attributes import AttributeTable
from handful.encoders.features import ImageFeatures, ViewWeights
from handful.registry import METHODS, ZERO_SHOT_METHOD, MethodChoice
from handful.research.adapters.attribute_mapping import AttributeScorer, fit_attribute_scorer
from handful.research.adapters.learner_head import LearnerHead
from handful.research.episodes.labelled import LabelledSet
from handful.research.experiments.run import Run
from handful.research.experiments.zero_shot import check_attributes
from handful.utils.errors import SettingError, require

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FittedAttributeHead:
    """An attribute scorer, and the view weights of its input features."""

    scorer: AttributeScorer
    view_weights: ViewWeights

    def compute_logits(self, features: ImageFeatures) -> FloatArray:
        """Compute the logits [image_count, table_row_count]."""
        return self.scorer(features.concatenate_views(self.view_weights))

    def record_logits(self, xp: ModuleType, views: Mapping[str, Any]) -> Any:
        """Raise SettingError, because this head has no ONNX graph."""
        raise SettingError("A head that needs attributes cannot be saved as a model.")


class AttributeHead:
    """Scores classes by their attributes, with a zero-shot run's network or a newly fitted one.

    Args:
        classes: The classes that have examples, in order of class id.
        run_directory: The run that is the encoder, if there is one.
    """

    traits = HeadTraits(from_attributes=True)

    def __init__(
        self,
        choice: MethodChoice,
        table: AttributeTable,
        classes: Iterable[str],
        run_directory: Path | None,
        device: str,
    ) -> None:
        require(
            METHODS[choice.name].load().traits.from_attributes,
            f"{choice.name} cannot use `attributes`. Omit `method`, or choose {ZERO_SHOT_METHOD}.",
        )
        self._choice = choice
        self._table = table
        self._device = device
        self._table_rows = table.get_row_indices(classes)
        self._attributes = torch.from_numpy(table.values)
        self._run_scorer = None
        run = Run.open(run_directory) if run_directory else None
        if run and run.recipe.traits.from_attributes:
            check_attributes(run, table)
            logger.info("Using the run's attribute mapping; the examples do not change it.")
            learner = LearnerHead.from_method(choice, run).learner
            penalties = torch.zeros(len(table.classes))
            self._run_scorer = AttributeScorer(learner, self._attributes, penalties, device)

    def fit(self, training_set: TrainingSet) -> FittedAttributeHead:
        """Fit the attribute mapping to the examples of `task`, unless a run provides one."""
        if self._run_scorer:
            return FittedAttributeHead(self._run_scorer, training_set.view_weights)
        class_ids = torch.tensor(self._table_rows)[training_set.class_indices]
        features = torch.tensor(training_set.vectors).flatten(1)
        examples = LabelledSet(features, class_ids, self._table.classes)
        options = dict(self._choice.options)
        scorer = fit_attribute_scorer(examples, self._attributes, options, self._device)
        return FittedAttributeHead(scorer, training_set.view_weights)
