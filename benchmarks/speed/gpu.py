"""Training and evaluation speed on a CUDA GPU, against the baselines on the same GPU."""

from functools import partial

import torch

from benchmarks.speed.baseline_loops import (
    create_baseline_step,
    evaluate_in_loop,
    use_reference_layers,
)
from benchmarks.speed.baseline_training import BASELINE_BUILDERS, create_third_party_step
from benchmarks.speed.timing import (
    format_number,
    format_ratio,
    measure_seconds,
    measure_step_seconds,
)
from benchmarks.speed.training import create_steady_job, list_methods
from handful import EpisodeSampler, evaluate, train

_TIME_BUDGET_SECONDS = 0.4


def compare_with_baselines(context):
    yield (
        "Recipe",
        "Baseline",
        "Its ms",
        "Ordinary ms",
        "Replayed ms",
        "Speed-up",
        "Evaluation's speed-up",
    )
    for method in list_methods(context):
        yield measure_method(context, method)


def measure_method(context, method):
    """Return the table row of step times and speed-ups for `method`."""
    name = f"{method}-omniglot"
    device = torch.device(context.device)
    job = create_steady_job(context, method)
    schedule = job.run.recipe.train
    eager_seconds, replay_seconds = (
        measure_step_seconds(
            partial(train, job.model, job.source, variant, data=job.data, device=context.device),
            0 if context.quick else _TIME_BUDGET_SECONDS,
        )
        for variant in (schedule.model_copy(update={"replay": replay}) for replay in (False, True))
    )
    splits = job.run.list_split_files(["val"])
    sampler = EpisodeSampler(
        splits.decode_images(splits.select_files("val")).preload_to_device(device)
    )
    episodes = context.scale_count(1000 if job.model.split()[0] else 100)
    evaluation_seconds = measure_seconds(
        partial(evaluate, job.model, sampler, episodes, context.device), _TIME_BUDGET_SECONDS
    )
    with use_reference_layers(job.model):
        evaluate_baseline = partial(evaluate_in_loop, job.model, sampler, 5, device)
        baseline_evaluation_seconds = (
            measure_seconds(evaluate_baseline, _TIME_BUDGET_SECONDS) / 5 * episodes
        )
        if name in BASELINE_BUILDERS:
            baseline_name = "higher" if method == "maml" else "easyfsl"
            step = create_third_party_step(name, schedule, device)
        else:
            baseline_name = "plain loop"
            step = create_baseline_step(job.model, job.source, schedule.tasks, device)
        baseline_seconds = measure_seconds(step, _TIME_BUDGET_SECONDS)
    step_cells = (
        format_number(1000 * seconds)
        for seconds in (baseline_seconds, eager_seconds, replay_seconds)
    )
    return (
        f"`{name}`",
        baseline_name,
        *step_cells,
        format_ratio(baseline_seconds / replay_seconds),
        format_ratio(baseline_evaluation_seconds / evaluation_seconds),
    )
