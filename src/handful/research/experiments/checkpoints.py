"""Writing metrics, weights and checkpoints during training, and reading them to resume."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
from safetensors import SafetensorError
from torch import nn

from handful.research.experiments.run import Run
from handful.research.run_format import (
    BEST_WEIGHTS_FILE,
    CHECKPOINT_FILE,
    METRICS_FILE,
    StoredHistory,
    encode_struct,
)
from handful.research.training.history import Checkpoint, History, TensorsByName
from handful.utils.errors import InputError
from handful.utils.storage import write_bytes

PRETRAIN_PHASE = "pretrain"
TRAIN_PHASE = "train"


@dataclass(frozen=True)
class RunWriter:
    """Writes the output of one training phase to the run directory.

    Attributes:
        learner: The module that the weights files store. During pretraining another module is
            trained, but a run that stops then must still load.
        phase: `pretrain` or `train`.
        summary_writer: A TensorBoard writer, or None.
    """

    run: Run
    learner: nn.Module
    phase: str
    summary_writer: Any = None

    def log_record(self, record: dict[str, Any]) -> None:
        """Append `record` to `metrics.jsonl`, and send its scalars to TensorBoard."""
        with (self.run.directory / METRICS_FILE).open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(_add_phase(self.phase, record)) + "\n")
        if not self.summary_writer:
            return
        scalars = {f"{self.phase}/{name}_loss": loss for name, loss in record["loss"].items()}
        scalars[f"{self.phase}/learning_rate"] = record["learning_rate"]
        for name, value in record.get("validation", {}).items():
            scalars[f"validation/{name}"] = value
        for tag, value in scalars.items():
            self.summary_writer.add_scalar(tag, value, record["step"])

    def save_weights(self, name: str, weights: TensorsByName, step: int) -> None:
        """Write `weights` to `<name>.safetensors`; during pretraining, the learner's at step 0."""
        if self.phase == PRETRAIN_PHASE:
            weights = self.learner.state_dict()
            step = 0
        write_weights(self.run.directory / f"{name}.safetensors", weights, step=str(step))

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` as one atomic file, so that a crash cannot mix two steps' state."""
        states = {
            "weights": checkpoint.weights,
            "best": checkpoint.best,
            "optimisers": checkpoint.optimisers,
        }
        tensors = {
            f"{prefix}:{name}": tensor
            for prefix, state in states.items()
            for name, tensor in state.items()
        }
        history = _serialize_history(checkpoint.history)
        write_weights(
            self.run.directory / CHECKPOINT_FILE, tensors, phase=self.phase, history=history
        )


def write_weights(path: Path, tensors: TensorsByName, **metadata: str) -> None:
    """Write `tensors` and `metadata` atomically to the safetensors file `path`."""
    cpu_tensors = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(cpu_tensors, metadata or None))


def read_checkpoints(run: Run) -> dict[str, Checkpoint]:
    """Return the latest checkpoint keyed by its phase, or {} if training has saved nothing."""
    path = run.directory / CHECKPOINT_FILE
    if not path.exists():
        if (run.directory / BEST_WEIGHTS_FILE).exists():
            raise InputError(
                f"{run.directory} has no {CHECKPOINT_FILE} to resume from. Its weights can still "
                "be used; "
                "to train it from scratch, pass `overwrite=True` instead of `resume=True`."
            )
        return {}
    try:
        states: dict[str, TensorsByName] = {"weights": {}, "best": {}, "optimisers": {}}
        with safetensors.safe_open(path, "pt") as checkpoint_file:
            metadata = checkpoint_file.metadata()
            tensor_names = checkpoint_file.keys()
            for name in tensor_names:
                prefix, _, key = name.partition(":")
                states[prefix][key] = checkpoint_file.get_tensor(name).clone()
        checkpoint = Checkpoint(
            history=_restore_history(metadata["history"]),
            weights=states["weights"],
            best=states["best"],
            optimisers=states["optimisers"],
        )
        return {metadata["phase"]: checkpoint}
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, so the run cannot be resumed: {error}.") from error


def truncate_metrics_log(run: Run, checkpoints: dict[str, Checkpoint]) -> None:
    """Remove the records after the checkpoint, whose steps a resumed run repeats."""
    records = run.read_pretraining_records() if TRAIN_PHASE in checkpoints else []
    for phase, checkpoint in checkpoints.items():
        records += [_add_phase(phase, record) for record in checkpoint.history.records]
    content = "".join(json.dumps(record) + "\n" for record in records)
    write_bytes(run.directory / METRICS_FILE, content.encode())


def _add_phase(phase: str, record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` as it is stored: only pretraining records have a `phase` key."""
    return {"phase": PRETRAIN_PHASE, **record} if phase == PRETRAIN_PHASE else record


def _serialize_history(history: History) -> str:
    stored = StoredHistory(
        records=history.records,
        steps=history.steps,
        seconds=history.seconds,
        best_step=history.best_step,
        best_score=history.best_score,
        measure=history.measure,
        finished=history.finished,
        seed=history.seed,
        losses=history.losses,
    )
    return encode_struct(stored)


def _restore_history(text: str) -> History:
    stored = msgspec.convert(json.loads(text), StoredHistory)
    return History(
        records=stored.records,
        steps=stored.steps,
        seconds=stored.seconds,
        best_step=stored.best_step,
        best_score=stored.best_score,
        measure=stored.measure,
        finished=stored.finished,
        seed=stored.seed,
        losses=stored.losses,
    )
