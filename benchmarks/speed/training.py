"""Training and evaluation speed of the trainable methods, with their shipped Omniglot recipes."""

from functools import cache, partial

import torch

from benchmarks.speed.baseline_loops import (
    count_flops,
    create_baseline_step,
    evaluate_in_loop,
    use_reference_layers,
)
from benchmarks.speed.baseline_training import create_third_party_step
from benchmarks.speed.timing import (
    format_number,
    format_ratio,
    measure_peak_flops,
    measure_seconds,
    measure_step_seconds,
    time_call,
    time_handful,
)
from handful import EpisodeSampler, Run, evaluate, train_recipe
from handful.research.experiments.image_tasks import plan_image_tasks
from handful.research.recipes.loading import load_recipe

METHODS = (
    *("protonet", "matching-fce", "siamese", "relation", "team", "gcr", "tadam", "maml"),
    *("fomaml", "reptile", "meta-lstm", "mann", "metagan", "metagan-maml"),
    *("baseline-plus-plus", "meta-baseline", "r2d2", "metaoptnet", "feat", "frn", "deepbdc"),
    *("anil", "meta-sgd"),
)
# No pretraining, freezing or validation, so that every step costs the same.
STEADY_STATE_SETTINGS = {"pretrain.ratio": 0, "train.freeze_for": 0, "train.validate_every": 0}
FIVE_WAY_SETTINGS = {"train.ways": 5, "train.queries": 19}
MAML_SETTINGS = {"train.tasks": 32, "train.queries": 5}
FLOAT32_SETTINGS = {"train.precision": "float32"}
BASELINE_CASES = (
    ("protonet", "60-way", {}),
    ("matching-fce", "60-way", {}),
    ("relation", "20-way", {}),
    ("maml", "32 tasks", MAML_SETTINGS),
    ("protonet", "60-way, float32", FLOAT32_SETTINGS),
    ("maml", "32 tasks, float32", MAML_SETTINGS | FLOAT32_SETTINGS),
    ("protonet", "5-way", FIVE_WAY_SETTINGS),
    ("relation", "5-way", FIVE_WAY_SETTINGS),
    ("feat", "60-way", {}),
)


def list_methods(context):
    return METHODS[::4] if context.quick else METHODS


def _build_settings(overrides):
    # Co-training decays during a run, which would make the step time vary.
    return STEADY_STATE_SETTINGS | {"cotraining.enabled": False} | overrides


def create_steady_job(context, method):
    recipe = load_recipe(f"{method}-omniglot", _build_settings({}))
    directories = (context.data_directory / "omniglot", context.work_directory / "run")
    return plan_image_tasks(recipe, *directories, torch.device(context.device))


def time_python_step(context, method, overrides, seconds=1.5):
    job = (
        f"{method}-omniglot",
        context.data_directory / "omniglot",
        context.work_directory / "run",
        _build_settings(overrides),
    )
    training = partial(train_recipe, *job, overwrite=True, device=context.device)
    return measure_step_seconds(training, 0 if context.quick else seconds)


def time_command_step(context, method, overrides, steps, name="run"):
    """Return the mean step seconds of a whole run, warm-up included, and its peak megabytes."""
    settings = _build_settings(overrides) | {"train.steps": context.scale_count(steps)}
    path_arguments = (
        "--data",
        context.data_directory / "omniglot",
        "--output",
        context.work_directory / name,
        "--overwrite",
    )
    assignments = (f"--set={key}={str(value).lower()}" for key, value in settings.items())
    measurement = time_handful(
        context, "train", f"{method}-omniglot", *path_arguments, *assignments
    )
    last_record = Run.open(context.work_directory / name).read_records()[-1]
    return last_record["seconds"] / last_record["step"], measurement.megabytes


@cache
def train_short_run(context, method):
    """Train `method` for 50 steps; return the step seconds, the peak megabytes and the run."""
    return *time_command_step(context, method, {}, 50, method), Run.open(
        context.work_directory / method
    )


def compare_with_baselines(context):
    yield (
        "Method",
        "Episodes",
        "Peer ms",
        "Python ms",
        "Speed-up",
        "Command ms",
        "Speed-up",
    )
    for method, name, overrides in BASELINE_CASES[:: 3 if context.quick else 1]:
        schedule = load_recipe(f"{method}-omniglot", overrides).train
        baseline_seconds = measure_seconds(
            create_third_party_step(f"{method}-omniglot", schedule, context.device), 2
        )
        python_seconds = time_python_step(context, method, overrides, 2.5)
        step_seconds = (
            python_seconds,
            time_command_step(context, method, overrides, round(5 / python_seconds))[0],
        )
        cells = (
            cell
            for step in step_seconds
            for cell in (format_number(1000 * step), format_ratio(baseline_seconds / step))
        )
        yield f"`{method}`", name, format_number(1000 * baseline_seconds), *cells


def measure_training(context):
    yield (
        "Recipe",
        "Plain ms",
        "Python ms",
        "Speed-up",
        "Of the limit",
        "Growth",
        "Command ms",
        "Peak MB",
    )
    device = torch.device(context.device)
    for method in list_methods(context):
        job = create_steady_job(context, method)
        recipe = job.run.recipe
        with use_reference_layers(job.model):
            step = create_baseline_step(job.model, job.source, recipe.train.tasks, device)
            baseline_seconds = measure_seconds(step)
            min_seconds = count_flops(step) / measure_peak_flops(context.device, True)
        python_seconds = time_python_step(context, method, {})
        tenfold_seconds = time_python_step(
            context, method, {"train.tasks": 10 * recipe.train.tasks}, 0
        )
        command_seconds, peak, _ = train_short_run(context, method)
        ratios = (
            format_ratio(baseline_seconds / python_seconds),
            f"{min_seconds / python_seconds:.0%}",
            format_ratio(tenfold_seconds / python_seconds),
        )
        cells = (
            format_number(1000 * baseline_seconds),
            format_number(1000 * python_seconds),
            *ratios,
            format_number(1000 * command_seconds),
        )
        yield f"`{method}-omniglot`", *cells, f"{peak:,.0f}"


def measure_evaluation(context):
    yield "Recipe", "Episodes", "Plain s", "Python s", "Speed-up", "Command s", "Peak MB"
    for method in list_methods(context):
        run = train_short_run(context, method)[2]
        splits = run.list_split_files(["val"])
        learner = run.load()
        sampler = EpisodeSampler(splits.decode_images(splits.select_files("val")))
        episodes = context.scale_count(1000 if learner.split()[0] else 100)
        python_seconds = time_call(partial(evaluate, learner, sampler, episodes, context.device))[0]
        with use_reference_layers(learner):
            evaluate_baseline = partial(
                evaluate_in_loop, learner, sampler, 5, torch.device(context.device)
            )
            baseline_seconds = measure_seconds(evaluate_baseline, 0.5) / 5 * episodes
        measurement = time_handful(
            context, "evaluate", run.directory, "--split=val", "--episodes", episodes
        )
        cells = (
            format_number(baseline_seconds),
            format_number(python_seconds),
            format_ratio(baseline_seconds / python_seconds),
            format_number(measurement.seconds),
        )
        yield f"`{method}-omniglot`", f"{episodes:,}", *cells, f"{measurement.megabytes:,.0f}"
