"""Speed of evaluating heads on stored features, including episode sampling."""

import json
import statistics
from functools import partial
from unittest import mock

import numpy as np
import torch
from easyfsl import methods as easyfsl
from easyfsl.datasets import FeaturesDataset
from easyfsl.samplers import TaskSampler
from easyfsl.utils import evaluate as easyfsl_evaluate

from benchmarks.common import create_learner, load_frozen_features
from benchmarks.speed.baseline_loops import count_flops, evaluate_in_loop
from benchmarks.speed.timing import (
    format_number,
    format_ratio,
    measure_peak_flops,
    measure_seconds,
    time_call,
    time_handful,
)
from handful import EpisodeSampler, LabelledSet, evaluate

# Per method: easyfsl's class, used with its defaults, and its episode count.
EASYFSL_METHODS = {
    "protonet": (easyfsl.PrototypicalNetworks, 1000),
    "simpleshot": (easyfsl.SimpleShot, 1000),
    "bd-cspn": (easyfsl.BDCSPN, 1000),
    "laplacian-shot": (easyfsl.LaplacianShot, 1000),
    "tim": (easyfsl.TIM, 100),
    "pt-map": (easyfsl.PTMAP, 50),
}
# Implementations alternate between rounds, so that changes in machine load affect all equally.
ROUND_COUNT = 5
HEADS = (*EASYFSL_METHODS, "team", "matching", "ridge", "kernel-ridge", "logistic")
# Features, ways, shots and queries.
SHAPES = ((64, 5, 1, 15), (1600, 5, 1, 15), (64, 2, 100, 15), (1600, 2, 100, 15), (64, 500, 1, 5))


def create_random_features(feature_count, class_count, rows_per_class):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(class_count).repeat(rows_per_class)
    centres, noise = (
        torch.randn(n, feature_count, generator=generator) for n in (class_count, len(labels))
    )
    x = centres[labels] * 2.5 * feature_count**-0.35 + noise
    return LabelledSet.from_arrays(torch.nn.functional.normalize(x), labels)


def evaluate_easyfsl(method, data, episodes, device, shots=1):
    dataset = FeaturesDataset(data.y.tolist(), data.x, list(data.classes))
    # easyfsl 1.5 passes an argument that torch's Sampler no longer takes.
    with mock.patch.object(torch.utils.data.Sampler, "__init__", lambda self, data_source: None):
        sampler = TaskSampler(dataset, 5, shots, 15, episodes)
    loader = torch.utils.data.DataLoader(
        dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn
    )
    return easyfsl_evaluate(method(), loader, device=device, use_tqdm=False)


def evaluate_dense_team(data, episodes, device):
    """Return 1-shot TEAM accuracy by the paper's dense formulas; supports are the prototypes."""
    accuracies = []
    scale = create_learner("team").scale
    for episode in EpisodeSampler(data).iter_batches(range(episodes), 1):
        order = episode.support.y[0].argsort()
        prototypes, queries = (
            scale * x.to(device) for x in (episode.support.x[0, order], episode.queries[0])
        )
        nearest = torch.cdist(prototypes, queries).topk(3, largest=False).indices
        must_link = (prototypes[:, None] - queries[nearest]).flatten(0, 1)
        first, second = torch.triu_indices(5, 5, 1)
        cannot_link = prototypes[first] - prototypes[second]
        y = (
            0.2 * must_link.T @ must_link / (len(must_link) + 5)
            - 0.002 * cannot_link.T @ cannot_link / 10
        )
        metric = torch.linalg.inv(torch.eye(len(y), device=device) + y)
        metric += 2 * torch.cat([prototypes, queries]).T.cov()
        differences = queries[:, None] - prototypes
        similarities = -(differences @ metric * differences).sum(2).sqrt()
        predicted = (similarities.log_softmax(1) + similarities.log_softmax(0)).argmax(1).cpu()
        accuracies.append((predicted == episode.targets[0]).double().mean().item())
    return statistics.mean(accuracies)


def compare_with_baselines(context):
    yield (
        "Method",
        "Shots",
        "Peer per s",
        "Python per s",
        "Speed-up",
        "Command per s",
        "Speed-up",
        "Accuracy %",
    )
    birds = load_frozen_features(
        context.data_directory / "cub100",
        classes=slice(1, context.scale_count(100, 11), 2),
        per_class=30,
    )
    cases = [
        (name, shots, birds, partial(evaluate_easyfsl, baseline, shots=shots), episode_count)
        for name, (baseline, episode_count) in EASYFSL_METHODS.items()
        for shots in (1, 5)
    ]
    cases.append(("team", 1, create_random_features(1600, 20, 600), evaluate_dense_team, 20))
    if context.quick:
        cases = [cases[0], cases[-1]]
    for name, shots, data, baseline, episode_count in cases:
        features_path = context.work_directory / "features.npz"
        episode_count = context.scale_count(episode_count)
        np.savez(features_path, features=data.x, labels=data.y)
        baseline(data, 2, context.device)
        sampler = EpisodeSampler(data, shots=shots)
        evaluate_handful = partial(evaluate, create_learner(name), sampler, 1000, context.device)
        rounds = []
        for _ in range(context.scale_count(ROUND_COUNT, min_count=1)):
            seconds, baseline_accuracy = time_call(
                partial(baseline, data, episode_count, context.device)
            )
            measurement = time_handful(
                context, "evaluate", features_path, "--method", name, "--shots", shots, "--json"
            )
            rounds.append(
                (
                    seconds,
                    measure_seconds(evaluate_handful),
                    json.loads(measurement.stdout)[0]["seconds"],
                )
            )
        seconds, python_seconds, command_seconds = np.median(rounds, 0)
        rates = (1000 / python_seconds, 1000 / command_seconds)
        cells = (
            cell
            for rate in rates
            for cell in (format_number(rate), format_ratio(rate * seconds / episode_count))
        )
        accuracy = evaluate_handful().per_episode[:episode_count].mean()
        accuracies = f"{100 * baseline_accuracy:.1f} / {100 * accuracy:.1f}"
        yield f"`{name}`", str(shots), format_number(episode_count / seconds), *cells, accuracies


def measure_task_shapes(context):
    yield "Method", *(f"{d:,} features, {n}-way {k}-shot" for d, n, k, _ in SHAPES)
    samplers = [
        EpisodeSampler(create_random_features(d, max(n, 20), k + 50), n, k, q)
        for d, n, k, q in SHAPES
    ]
    for name in HEADS[:: 6 if context.quick else 1]:
        yield (
            f"`{name}`",
            *(_compare_with_loop(context, create_learner(name), sampler) for sampler in samplers),
        )


def _compare_with_loop(context, head, sampler):
    """Format episodes per second, the speed-up over a loop, and the fraction of peak FLOPS."""
    evaluate_one_episode = partial(evaluate_in_loop, head, sampler, 1, torch.device(context.device))
    baseline_seconds = measure_seconds(evaluate_one_episode, 0.2)
    episodes = min(1000, max(2, round(0.5 / baseline_seconds)))
    handful_seconds = (
        measure_seconds(partial(evaluate, head, sampler, episodes, context.device), 0.3) / episodes
    )
    min_seconds = count_flops(evaluate_one_episode) / measure_peak_flops(context.device, False)
    speedup = format_ratio(baseline_seconds / handful_seconds)
    return f"{format_number(1 / handful_seconds)} ({speedup}, {min_seconds / handful_seconds:.0%})"
