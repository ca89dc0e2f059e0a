"""Hyperparameter sweeps for the heads' defaults on frozen features, on the tuning classes."""

import itertools
from unittest import mock

import numpy as np
import scipy.optimize
import torch

from benchmarks.common import create_parser, print_header, print_row
from benchmarks.feature_datasets import load_tuning_datasets
from handful import (
    EpisodeSampler,
    KernelRidge,
    Matching,
    ProtoNet,
    Ridge,
    SimpleShot,
    Team,
    evaluate,
)
from handful.core.head import TrainingSet
from handful.encoders.features import DEFAULT_VIEW, ImageFeatures
from handful.heads.solvers import kernel
from handful.heads.view_regressor import ViewRegressor


def compute_log_losses(learners, datasets):
    """Return each learner's mean log loss over `datasets` and task shapes, as table cells."""
    losses = []
    for dataset, ways, shots in itertools.product(datasets, (2, 5, 20, 50), (1, 5, 10)):
        batch = EpisodeSampler(dataset, ways, shots, 5).sample(range(2000 // ways))
        losses.append([learner.loss(batch)["main"] for learner in learners])
    return [f"{loss:.3f}" for loss in np.mean(losses, 0)]


def sweep_logit_scales(datasets):
    scales = (6, 8, 10, 12.5, 14, 17, 20, 25, 30)
    print_header("Log loss with logits times", *scales)
    print_row("ridge", *compute_log_losses([Ridge(scale=s) for s in scales], datasets))
    print_row(
        "protonet", *compute_log_losses([ProtoNet(temperature=1 / s) for s in scales], datasets)
    )
    print_row("matching", *compute_log_losses([Matching(scale=s) for s in scales], datasets))
    print_row("simpleshot", *compute_log_losses([SimpleShot(scale=s) for s in scales], datasets))
    scales = (1, 2, 3, 5, 8)
    print_header("TEAM's 1-shot accuracy at scale", *scales)
    for imbalance in (None, 2):
        samplers = [EpisodeSampler(dataset, imbalance=imbalance) for dataset in datasets]
        accuracies = [
            [evaluate(Team(scale=s), sampler).accuracy for sampler in samplers] for s in scales
        ]
        cells = (f"{100 * mean:.2f}" for mean in np.mean(accuracies, 1))
        print_row("skewed" if imbalance else "balanced", *cells)


def sweep_kernel_constants(datasets):
    samplers = [
        EpisodeSampler(dataset, len(dataset.classes), k, 10)
        for dataset in datasets
        for k in (1, 3, 10)
    ]
    print_header("All-way accuracy with", "half the value", "the value", "twice the value")
    for name in ("PENALTY", "SHARPNESS", "CENTERING", "SHRINKAGE"):
        cells = []
        for factor in (0.5, 1, 2):
            with mock.patch.object(kernel, name, factor * getattr(kernel, name)):
                learner = KernelRidge(penalty=kernel.PENALTY)
                scores = [
                    evaluate(learner, sampler, 400 // sampler.ways).accuracy for sampler in samplers
                ]
            cells.append(f"{100 * np.mean(scores):.2f}")
        print_row(name, *cells)


def fit_default_scale(datasets):
    """Fit and print the four coefficients of the default logit scale by minimizing log loss."""
    tasks = []
    for dataset, shots in itertools.product(datasets, (1, 2, 3, 5, 10)):
        for ways in {2, 5, min(20, len(dataset.classes)), len(dataset.classes)}:
            batch = EpisodeSampler(dataset, ways, shots, 10).sample(range(max(1, 100 // ways)))
            for x, y, queries, targets in zip(
                batch.support.x, batch.support.y, batch.queries, batch.targets, strict=True
            ):
                task = TrainingSet(
                    ImageFeatures({DEFAULT_VIEW: x.numpy()}), y.numpy(), np.arange(len(y)), {}
                )
                head = ViewRegressor.fit(task, DEFAULT_VIEW, kernel.PENALTY, float)
                terms = [
                    1,
                    head.mean_similarity,
                    np.log(shots) * (1 - head.mean_similarity),
                    np.log(ways) * head.mean_similarity,
                ]
                scores = torch.from_numpy(head.compute_scores(np, queries.numpy()).scores)
                tasks.append((np.array(terms), scores, targets, len(batch.targets)))

    def compute_loss(coefficients):
        cross_entropy = torch.nn.functional.cross_entropy
        return sum(
            cross_entropy(np.exp(t @ coefficients) * s, y).item() / count
            for t, s, y, count in tasks
        )

    print(
        "\nDefault scale coefficients:",
        scipy.optimize.minimize(compute_loss, [3, 0, 0, 0], tol=1e-2).x.round(2),
    )


def main():
    datasets = {
        name: dataset
        for name, (dataset, _) in load_tuning_datasets(
            create_parser(__doc__).parse_args().data
        ).items()
    }
    sweep_kernel_constants(datasets.values())
    fit_default_scale(datasets.values())
    sweep_logit_scales([datasets["cifar100"], datasets["cub100"]])


if __name__ == "__main__":
    main()
