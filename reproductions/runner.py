"""A result store that computes missing results. It resumes after an interruption."""

import json
import time
from contextlib import contextmanager, suppress
from importlib.metadata import version
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.machine import describe_hardware
from handful import Run, plot, train_recipe
from handful.research.comparison.method_comparison import EvaluationRequest, compare_methods
from handful.research.recipes.loading import load_recipe
from handful.research.run_format import METRICS_FILE, PRETRAINED_WEIGHTS_FILE
from handful.utils.storage import write_bytes, write_manifest
from reproductions.result_store import (
    FIGURES_DIRECTORY,
    RESULT_FORMAT,
    RESULT_VERSION,
    MissingResultError,
    ResultStore,
    encode_accuracies,
    format_evaluate_arguments,
)

_DATASET_DIRECTORIES = {"cifar-fs": "cifar100", "fc100": "cifar100", "omniglot-random": "omniglot"}
_HARDWARE_FILE = "finished-on.txt"  # Written when training has finished.
_CPU_TIME_FILE = "processor-seconds.txt"
_TIMED_STEPS = 16
_TIMED_ROUNDS = 4


class ExperimentRunner(ResultStore):
    """Trains, evaluates and plots on demand, and writes the results to `directory`."""

    def __init__(self, directory, data_directory, runs_directory, device):
        super().__init__(directory)
        self.data_directory = data_directory
        self.runs_directory = runs_directory
        self.device = device

    def get_scores(self, spec, methods, **options):
        with suppress(MissingResultError):
            return super().get_scores(spec, methods, **options)
        run = self.train_run(spec)
        record = {
            "recipe": run.recipe.model_dump(mode="json", exclude_defaults=True),
            "cost": _summarise_cost(run, spec),
            "scores": {},
        }
        with suppress(MissingResultError):
            existing_record = self.read_record(spec)
            # A different cost identifies a different run of the recipe, whose scores are dropped.
            if existing_record["cost"] == record["cost"]:
                record["scores"] = existing_record["scores"]
        print(f"Evaluating {spec.name} {format_evaluate_arguments(None, options)}", flush=True)
        episode_options = dict(options)
        split = episode_options.pop("split", "test")
        generalised = episode_options.pop("generalised", False)
        data_path = self._get_data_path(spec)
        request = EvaluationRequest(
            run.directory,
            methods,
            episode_options,
            data_path,
            split,
            generalised,
            device=self.device,
        )
        for method, scores in zip(methods, compare_methods(request), strict=True):
            record["scores"][format_evaluate_arguments(method, options)] = _serialise_scores(scores)
        record["versions"] = {name: version(name) for name in ("handful", "torch")}
        write_manifest(self.get_result_path(spec), RESULT_FORMAT, RESULT_VERSION, record)
        return super().get_scores(spec, methods, **options)

    def get_step_times(self, specs):
        """Return the minimum over several rounds, because a shared machine's speed drifts."""
        with suppress(MissingResultError):
            return super().get_step_times(specs)
        rounds = [[self._measure_step_time(spec) for spec in specs] for _ in range(_TIMED_ROUNDS)]
        min_times = {
            spec.arguments: {phase: min(times[phase] for times in samples) for phase in samples[0]}
            for spec, *samples in zip(specs, *rounds, strict=True)
        }
        write_bytes(self.step_times_path, json.dumps(min_times, indent=1).encode())
        return super().get_step_times(specs)

    def embed_figure(self, name, *specs, file_stem=None):
        path = FIGURES_DIRECTORY / f"{file_stem or name}.png"
        if not path.exists():
            print(f"Plotting {path.name}", flush=True)
            run_directories = [self.train_run(spec).directory for spec in specs]
            data_path = self._get_data_path(specs[0]) if specs else None
            path.parent.mkdir(exist_ok=True)
            plot(name, *run_directories, data=data_path, device=self.device).savefig(path, dpi=80)
        return super().embed_figure(name, *specs, file_stem=file_stem)

    def train_run(self, spec):
        """Return the finished `Run` of `spec`, training or resuming it if necessary."""
        run_directory = self.runs_directory / spec.name
        if (run_directory / _HARDWARE_FILE).exists():
            run = Run.open(run_directory)
            if spec.matches_recipe(run.recipe):
                return run
        print(f"Training {spec.name}", flush=True)
        with _record_cpu_time(run_directory / _CPU_TIME_FILE):
            run, _ = train_recipe(
                spec.resolved_recipe,
                self._get_data_path(spec),
                run_directory,
                resume=True,
                device=self.device,
                share_pretraining=self._find_pretrained_run(spec),
            )
        write_bytes(run_directory / _HARDWARE_FILE, describe_hardware(self.device).encode())
        return run

    def _measure_step_time(self, spec):
        """Time a shortened run, which has the same fraction of frozen and co-trained steps."""
        print(f"Timing {spec.name}", flush=True)
        phases = ["pretrain", "train"] if spec.resolved_recipe.pretraining_steps else ["train"]
        overrides = {f"{phase}.steps": _TIMED_STEPS for phase in phases}
        timestamps = []

        def record_timestamp():
            timestamps.append(time.process_time())
            return False

        with TemporaryDirectory() as run_directory:
            train_recipe(
                load_recipe(spec.resolved_recipe, overrides),
                self._get_data_path(spec),
                run_directory,
                device=self.device,
                stop=record_timestamp,
            )
        # Exclude each phase's warm-up steps, and its last step, which includes validation.
        durations = np.diff(np.reshape(timestamps, (len(phases), -1)))[:, 1:-1]
        return dict(zip(phases, durations.mean(1).round(5).tolist(), strict=True))

    def _find_pretrained_run(self, spec):
        if spec.pretraining_source is None:
            return None
        run_directory = self.runs_directory / spec.pretraining_source.name
        return run_directory if (run_directory / PRETRAINED_WEIGHTS_FILE).exists() else None

    def _get_data_path(self, spec):
        recipe = spec.resolved_recipe
        if recipe.dataset.generated:
            return None
        return self.data_directory / _DATASET_DIRECTORIES.get(recipe.data.name, recipe.data.name)


@contextmanager
def _record_cpu_time(path):
    """Add the block's CPU time, which is independent of machine load, to the total in `path`.

    A killed process leaves no file; the wall-clock time in its metrics log is then used.
    """
    start_time = time.process_time()
    if path.exists():
        start_time -= float(path.read_text("utf-8"))
        path.unlink()
    elif path.with_name(METRICS_FILE).exists():
        start_time -= _sum_wall_seconds(Run.open(path.parent))
    try:
        yield
    finally:
        write_bytes(path, f"{time.process_time() - start_time:.1f}".encode())


def _serialise_scores(scores):
    result = scores.to_json_dict(per_episode=True)
    is_accuracy = scores.measure == "accuracy"
    summary = {key: round(result[key], 5) for key in ("accuracy", "ci95")} if is_accuracy else {}
    return summary | {
        "transductive": result["transductive"],
        "metrics": {
            name: value
            for name, value in result["metrics"].items()
            if not name.startswith(("versus", "difference"))
        },
        "per_episode": encode_accuracies(result["per_episode"] if is_accuracy else []),
    }


def _read_final_records(run):
    """Return the last log record of each phase."""
    return {record.get("phase"): record for record in run.read_records()}.values()


def _sum_wall_seconds(run):
    return sum(record["seconds"] for record in _read_final_records(run))


def _summarise_cost(run, spec):
    return {
        "steps": [record["step"] for record in _read_final_records(run)],
        "seconds": round(_sum_wall_seconds(run), 2),
        "processor_seconds": float((run.directory / _CPU_TIME_FILE).read_text("utf-8")),
        "shared_pretraining": bool(spec.pretraining_source and run.recipe.pretraining_steps),
        "hardware": (run.directory / _HARDWARE_FILE).read_text("utf-8"),
    }
