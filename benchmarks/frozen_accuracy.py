"""Accuracy on frozen features of the default head, the other heads, and int8 encoders."""

from functools import partial

import numpy as np
import torch

from benchmarks.common import (
    create_learner,
    create_parser,
    format_estimate,
    load_frozen_features,
    print_header,
    print_row,
)
from benchmarks.feature_datasets import load_test_datasets
from handful import EpisodeSampler, Support, evaluate
from handful.registry import DEFAULT_METHOD
from handful.research.episodes.ops import take_rows
from handful.research.evaluation.scores import MeanEstimate

FULL_DATASETS = ("cub100", "ucmerced", "neu-steel")


def compare_precisions(data_directory):
    print_header("float32, and int8 minus that", *FULL_DATASETS, "Mean")
    load_features = partial(load_frozen_features, per_class=25)
    test_classes = {"cub100": slice(1, None, 2)}
    datasets = [
        [
            load_features(data_directory / name, sampler, test_classes.get(name, slice(None)))
            for sampler in ("float32", "auto")
        ]
        for name in FULL_DATASETS
    ]
    for ways, shots in [(5, 1), (5, 5), (None, 1), (None, 5)]:
        cells = []
        differences = []
        for pair in datasets:
            samplers = (
                EpisodeSampler(dataset, ways or len(dataset.classes), shots) for dataset in pair
            )
            float32, int8 = (
                evaluate(create_learner(DEFAULT_METHOD), sampler, 5000 // sampler.ways)
                for sampler in samplers
            )
            differences.append(int8.minus(float32).mean)
            cells.append(f"{100 * float32.accuracy:.2f}, {100 * differences[-1]:+.2f}")
        task = f"{ways or 'all'}-way {shots}-shot"
        print_row(task, *cells, f"{100 * np.mean(differences):+.2f}")


def create_all_way_sampler(dataset, shots):
    """Return a sampler of all-way tasks, and the episode count for about 30,000 queries."""
    return EpisodeSampler(dataset, len(dataset.classes), shots), 2000 // len(dataset.classes)


def compare_default_with_ridge(datasets):
    print_header("Shots: `ridge`, and the default's gain", *datasets)
    for shots in (1, 2, 5, 10):
        cells = []
        for dataset in datasets.values():
            ridge, default = (
                evaluate(create_learner(method), *create_all_way_sampler(dataset, shots))
                for method in ("ridge", DEFAULT_METHOD)
            )
            cells.append(
                f"{100 * ridge.accuracy:.1f}, {format_estimate(default.minus(ridge), signed=True)}"
            )
        print_row(shots, *cells)


def compare_methods(datasets):
    methods = [DEFAULT_METHOD, "ridge", "logistic", "simpleshot", "bd-cspn", "laplacian-shot"]
    methods += ["tim", "pt-map", "team", "team:bisim=false"]
    tasks = {
        f"{k}-shot, {'skewed' if skew else 'balanced'}": (k, skew)
        for k in (1, 5)
        for skew in (None, 2)
    }
    samplers = [
        [EpisodeSampler(datasets[n], 5, k, 15, skew) for n in FULL_DATASETS]
        for k, skew in tasks.values()
    ]
    baseline = [
        np.mean([evaluate(create_learner("protonet"), sampler).per_episode for sampler in row], 0)
        for row in samplers
    ]
    print_header("5-way", *tasks)
    print_row("`protonet`", *(format_estimate(MeanEstimate.from_samples(row)) for row in baseline))
    for method in methods:
        accuracies = [
            np.mean([evaluate(create_learner(method), sampler).per_episode for sampler in row], 0)
            for row in samplers
        ]
        print_row(
            f"`{method}`",
            *(
                format_estimate(MeanEstimate.from_samples(accuracy - baseline_accuracy), True)
                for accuracy, baseline_accuracy in zip(accuracies, baseline, strict=True)
            ),
        )


def compare_class_imbalance(datasets):
    print_header("Recall % with 1 / 3 / 20 examples", *datasets)
    for method in ("protonet", "ridge", DEFAULT_METHOD):
        learner = create_learner(method)
        cells = []
        for dataset in datasets.values():
            batch = EpisodeSampler(dataset, ways=3, shots=20).sample(range(1000))
            rows = batch.support.y.argsort(stable=True)[:, [0, 20, 21, 22, *range(40, 60)]]
            support = Support(take_rows(batch.support.x, rows), take_rows(batch.support.y, rows), 3)
            predicted = learner.predict(learner.adapt(support), batch.queries).argmax(2)
            recalls = torch.bincount(batch.targets[predicted == batch.targets]) / (1000 * 15)
            cells.append(" / ".join(f"{100 * recall:.1f}" for recall in recalls))
        print_row(f"`{method}`", *cells)


def main():
    data_directory = create_parser(__doc__).parse_args().data
    datasets = {name: dataset for name, (dataset, _) in load_test_datasets(data_directory).items()}
    compare_default_with_ridge(datasets)
    compare_methods(datasets)
    compare_class_imbalance(datasets)
    compare_precisions(data_directory)


if __name__ == "__main__":
    main()
