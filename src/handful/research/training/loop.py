"""The training loop. It depends only on losses, parameter groups and a batch source."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import nn

from handful.research.episodes.devices import fork_random_state, move_to_device, seed_torch
from handful.research.episodes.episode import BatchSource, LabelledBatch
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.learner import Trainable
from handful.research.episodes.modes import use_evaluation_mode
from handful.research.episodes.sampler import EpisodeSampler
from handful.research.evaluation.scores import EvaluationScores
from handful.research.training.history import BestModelTracker, Checkpoint, History, Recorder
from handful.research.training.schedule import Schedule
from handful.research.training.step_executor import StepExecutor
from handful.research.training.workers import Workers
from handful.utils.errors import SettingError
from handful.utils.hardware import keep_freed_memory_temporarily, limit_thread_pools
from handful.utils.progress import track_progress

logger = logging.getLogger(__name__)

LOG_INTERVAL_STEPS = 100
SECONDS_BETWEEN_CHECKPOINTS = 60


@keep_freed_memory_temporarily()
@limit_thread_pools()
def train[Batch](
    trainable: Trainable[Batch],
    source: BatchSource[Batch],
    schedule: Schedule,
    validate: Callable[[], EvaluationScores] | None = None,
    *,
    data: LabelledSet | None = None,
    recorder: Recorder | None = None,
    device: str | Workers = "auto",
    resume: Checkpoint | None = None,
    stop: Callable[[], bool] = lambda: False,
    description: str = "Training",
) -> History:
    """Train `trainable` in place, and leave it in evaluation mode with its best weights.

    Args:
        validate: Called every `schedule.validate_every` steps to select the best weights.
        data: The training set for the model's `prepare` and `refresh` hooks. Defaults to the
            data of `source` if that is an `EpisodeSampler`.
        device: A device name, or launched `Workers` for distributed training.
        resume: A checkpoint that an earlier call passed to its `recorder`.
        stop: Called after each step. If it returns True, training saves a checkpoint and returns.

    Raises:
        TrainingDiverged: The loss or the weights diverged. The model is rolled back first.
    """
    workers = Workers(device) if isinstance(device, str) else device
    if isinstance(source, EpisodeSampler):
        data = data or source.get_training_data()
        source = cast(
            BatchSource[Batch], source.with_data(source.data.preload_to_device(workers.device))
        )
    trainable.to(workers.device)
    if resume:
        trainable.load_state_dict(resume.weights)
    else:
        _call_data_hook(trainable, trainable.prepare, data, workers.device)
    trainable.mark_trained()
    executor = StepExecutor(trainable.train(), schedule, workers)
    if resume:
        executor.load_optimiser_state(resume.optimisers)
    history = resume.history if resume else History(seed=int(torch.randint(2**31, ())))
    tracker = BestModelTracker(trainable, recorder, history, resume.best if resume else {})
    loop = _TrainingLoop(executor, tracker, data, validate if schedule.validate_every else None)
    try:
        with fork_random_state(workers.device):
            loop.run_steps(source, stop, description)
    finally:
        executor.unfreeze_modules()
        trainable.eval()
        tracker.save_weights()
    if tracker.best_weights:
        trainable.load_state_dict(tracker.best_weights)
    history.best_step = history.best_step or history.steps
    return history


class _TrainingLoop:
    def __init__(
        self,
        executor: StepExecutor,
        tracker: BestModelTracker,
        data: LabelledSet | None,
        validate: Callable[[], EvaluationScores] | None,
    ) -> None:
        self.executor = executor
        self.tracker = tracker
        self.data = data
        self.validate = validate
        self.history = tracker.history
        self.schedule = executor.schedule
        self.workers = executor.workers
        self.start_time = time.perf_counter() - tracker.history.seconds

    def run_steps(
        self, source: BatchSource[Any], stop: Callable[[], bool], description: str
    ) -> None:
        history = self.history
        workers = self.workers
        if history.finished:
            return
        self.tracker.save_checkpoint(self.executor.get_optimiser_state())
        checkpoint_seconds = history.seconds
        with track_progress(description, self.schedule.steps - history.steps) as meter:
            for step, batch in enumerate(self._iterate_batches(source), history.steps + 1):
                # Seeding each step makes its random numbers independent of earlier steps.
                seed_torch(history.seed + step * workers.count + workers.rank, workers.device)
                for name, loss in self.executor.run_step(batch, step).items():
                    history.losses.setdefault(name, []).append(loss)
                history.steps = step
                history.seconds = time.perf_counter() - self.start_time
                meter.advance()
                was_validated = self._log_and_validate()
                should_stop = workers.reduce_any(stop())
                is_overdue = history.seconds - checkpoint_seconds > SECONDS_BETWEEN_CHECKPOINTS
                if was_validated or is_overdue or should_stop or history.finished:
                    checkpoint_seconds = history.seconds
                    self.tracker.save_checkpoint(self.executor.get_optimiser_state())
                    self.tracker.save_weights()
                if history.finished:
                    return
                if should_stop:
                    # Refresh after the checkpoint, which must equal an uninterrupted run's state.
                    self._refresh_model()
                    return

    def _iterate_batches[Batch](self, source: BatchSource[Batch]) -> Iterator[Batch]:
        task_count = self.schedule.tasks
        indices = range(self.history.steps * task_count, self.schedule.steps * task_count)
        if self.workers.count == 1:
            return source.iter_batches(indices, task_count)
        return (
            source.sample(self.workers.select_shard(range(start, start + task_count)))
            for start in indices[::task_count]
        )

    def _log_and_validate(self) -> bool:
        """Log, validate and apply early stopping if due. Return True if validation ran."""
        history = self.history
        schedule = self.schedule
        step = history.steps
        is_last_step = step == schedule.steps
        history.finished = is_last_step
        should_validate = self.validate is not None and (
            is_last_step or step % schedule.validate_every == 0
        )
        if should_validate or is_last_step:
            self._refresh_model()
        if should_validate or is_last_step or step % LOG_INTERVAL_STEPS == 0:
            scores = self.validate() if self.validate and should_validate else None
            self.tracker.record_metrics(schedule.compute_learning_rate(step - 1), scores)
        if should_validate:
            has_plateaued = 0 < schedule.patience <= step - history.best_step
            if self.workers.reduce_any(has_plateaued):
                logger.info("Early stopping: no better validation in %d steps.", schedule.patience)
                history.finished = True
        return should_validate

    def _refresh_model(self) -> None:
        model = self.executor.trainable
        _call_data_hook(model, model.refresh, self.data, self.workers.device)


def _call_data_hook(
    model: nn.Module,
    hook: Callable[[Iterable[LabelledBatch]], None],
    data: LabelledSet | None,
    device: torch.device,
) -> None:
    """Call `hook` with a lazy iterator over `data`, with `model` in evaluation mode."""

    def iterate_rows() -> Iterator[LabelledBatch]:
        if data is None:
            raise SettingError("This method reads the whole training set: pass `data` to train.")
        for rows in data.iter_batches():
            yield move_to_device(rows, device)

    with use_evaluation_mode(model):
        hook(iterate_rows())
