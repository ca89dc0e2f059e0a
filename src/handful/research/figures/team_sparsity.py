"""TEAM's motivation for starting from the identity: an oracle metric is nearly diagonal."""

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from handful.research.episodes.ops import compute_squared_distances
from handful.research.experiments.run import Run
from handful.research.figures.common import BLUE, add_caption, create_subplots, sample_test_episodes
from handful.utils.errors import require

TARGET_NEIGHBOURS = 3


def compute_lmnn_loss(points: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Compute the LMNN loss of `points` [n, D] with target neighbour indices `targets` [n, k]."""
    distances = compute_squared_distances(points[None], points[None])[0]
    target_distances = distances.gather(1, targets)
    violations = (1 + target_distances.unsqueeze(2) - distances.unsqueeze(1)).relu()
    return target_distances.sum() + (violations * (labels[:, None] != labels).unsqueeze(1)).sum()


def fit_lmnn(points: Tensor, labels: Tensor, steps: int = 300) -> Tensor:
    """Fit a large-margin nearest neighbour metric M = L^T L by gradient descent from L = I."""
    points = points - points.mean(0)
    is_excluded = (labels[:, None] != labels) | torch.eye(len(labels), dtype=torch.bool)
    distances = torch.cdist(points, points).masked_fill(is_excluded, torch.inf)
    targets = distances.topk(TARGET_NEIGHBOURS, largest=False).indices
    projection = torch.eye(points.shape[1], requires_grad=True)
    optimiser = torch.optim.SGD([projection], lr=0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        with torch.enable_grad():
            compute_lmnn_loss(points @ projection.T, labels, targets).backward()
        torch.nn.utils.clip_grad_norm_(projection, 1.0)  # Makes the step size scale-invariant.
        optimiser.step()
    return (projection.T @ projection).detach()


def draw_figure(run: Run, *, seed: int = 0) -> Figure:
    episode = sample_test_episodes(run, ways=5, shots=5, queries=15, seed=seed)
    with torch.no_grad():
        points = run.load_backbone()(torch.cat([episode.support.x, episode.queries], 1)[0]).flatten(
            1
        )
    require(
        points.shape[1] <= 4096,
        f"This figure is limited to 4,096 features, got {points.shape[1]:,}.",
    )
    metric = fit_lmnn(points, torch.cat([episode.support.y, episode.targets], 1)[0])
    entries = ((metric - metric.min()) / (metric.max() - metric.min())).numpy()
    figure, (heatmap_axes, rank_axes) = create_subplots(
        "An oracle metric for one 5-way 5-shot episode", 1, 2, (10, 4.6)
    )
    figure.colorbar(heatmap_axes.imshow(entries, interpolation="antialiased"), ax=heatmap_axes)
    heatmap_axes.set(title="Entries, rescaled to 0 to 1", xlabel="Feature", ylabel="Feature")
    sorted_entries = np.sort(entries, axis=None)[::-1]
    rank_axes.plot(range(1, len(sorted_entries) + 1), sorted_entries, color=BLUE, rasterized=True)
    rank_axes.axvline(len(metric), color="0.6", linestyle=":", label="Size of the diagonal")
    rank_axes.set(title="Entries in descending order", xlabel="Rank", xscale="log")
    rank_axes.legend(frameon=False)
    add_caption(
        figure,
        "Fitted by LMNN with the labels of all 100 images of test classes. "
        "It starts from the identity, which itself favours a diagonal.",
    )
    return figure
