"""The validated inputs of the training loop, built before anything is written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from handful.research.episodes.episode import BatchSource, LabelledBatch
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.learner import Trainable
from handful.research.evaluation.scores import EvaluationScores
from handful.research.experiments.run import Run


@dataclass(frozen=True)
class TrainingPlan:
    """The model, data sources and validation function of one run.

    Attributes:
        validate: Scores the model on the validation episodes; None disables validation.
        data: The labelled training set, for methods that read all of it.
        minibatches: Non-episodic batches for pretraining; None if the recipe has no pretraining.
    """

    run: Run
    model: Trainable[Any]
    source: BatchSource[Any]
    validate: Callable[[], EvaluationScores] | None
    data: LabelledSet | None = None
    minibatches: BatchSource[LabelledBatch] | None = None
