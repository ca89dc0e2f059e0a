"""Training history, checkpoints and best-model tracking."""

import logging
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from handful.research.evaluation.scores import EvaluationScores, MetricName, format_score

logger = logging.getLogger(__name__)

type TensorsByName = dict[str, Tensor]


@dataclass
class History:
    """The JSON-serialisable state of a training loop. Field names are keys of a checkpoint file.

    With the tensors of a `Checkpoint`, it determines all later steps.

    Attributes:
        records: The logged losses and validation scores.
        best_step, best_score: The step and value of the best validation `measure`.
        finished: True after the last step, or after early stopping.
        seed: Added to the step number to seed torch for that step.
        losses: The losses since the last record, by parameter group.
    """

    records: list[dict[str, Any]] = field(default_factory=list)
    steps: int = 0
    seconds: float = 0.0
    best_step: int = 0
    best_score: float | None = None
    measure: MetricName = "accuracy"
    finished: bool = False
    seed: int = 0
    losses: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    """The state required to resume training: current weights, best weights and optimiser state."""

    history: History
    weights: TensorsByName
    best: TensorsByName
    optimisers: TensorsByName


class Recorder(Protocol):
    """A destination for log records, weights and checkpoints, such as a run directory."""

    def log_record(self, record: dict[str, Any]) -> None: ...

    def save_weights(self, name: str, weights: TensorsByName, step: int) -> None:
        """Store `weights` under `name`, which is "best" or "last"."""

    def save_checkpoint(self, checkpoint: Checkpoint) -> None: ...


class BestModelTracker:
    """Updates the history and the best weights, and forwards both to the recorder."""

    def __init__(
        self,
        model: nn.Module,
        recorder: Recorder | None,
        history: History,
        best_weights: TensorsByName,
    ) -> None:
        self.model = model
        self.recorder = recorder
        self.history = history
        self.best_weights = best_weights
        # An interrupted run may have saved best weights that are newer than its checkpoint.
        if recorder and best_weights:
            recorder.save_weights("best", best_weights, history.best_step)

    def record_metrics(self, learning_rate: float, scores: EvaluationScores | None) -> None:
        """Log the mean losses since the last record, and the validation `scores` if any."""
        history = self.history
        record = {
            "step": history.steps,
            "seconds": round(history.seconds, 2),
            "learning_rate": learning_rate,
            "loss": {name: sum(losses) / len(losses) for name, losses in history.losses.items()},
        }
        history.losses = {}
        if scores is not None:
            summary = {scores.measure: scores.mean, "ci95": scores.ci95}
            record["validation"] = summary | scores.metrics
            logger.info(
                "Step %d: validation %s", history.steps, format_score(scores.measure, scores.mean)
            )
            if scores.is_better_than(history.best_score):
                self._update_best(scores)
        history.records.append(record)
        if self.recorder:
            self.recorder.log_record(record)

    def save_checkpoint(self, optimiser_state: TensorsByName) -> None:
        if self.recorder:
            weights = self.model.state_dict()
            checkpoint = Checkpoint(self.history, weights, self.best_weights, optimiser_state)
            self.recorder.save_checkpoint(checkpoint)

    def save_weights(self) -> None:
        """Save the last and the best weights, which are equal before the first validation."""
        if not self.recorder:
            return
        last_weights = self.model.state_dict()
        best_step = self.history.best_step or self.history.steps
        self.recorder.save_weights("last", last_weights, self.history.steps)
        self.recorder.save_weights("best", self.best_weights or last_weights, best_step)

    def _update_best(self, scores: EvaluationScores) -> None:
        self.history.best_step = self.history.steps
        self.history.best_score = scores.mean
        self.history.measure = scores.measure
        state = self.model.state_dict()
        self.best_weights = {name: tensor.clone() for name, tensor in state.items()}
