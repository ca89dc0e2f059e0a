"""Relation Net: matches that are scattered in the embedding separate in the relation module."""

from typing import Any

import torch
from matplotlib.figure import Figure
from sklearn.decomposition import PCA

from handful.research.episodes.episode import Support
from handful.research.experiments.run import Run
from handful.research.figures.common import (
    add_caption,
    create_subplots,
    require_method,
    sample_test_episodes,
)

_STYLES = {"Other classes": ("#CC29A8", "."), "Matches": ("#00B7D4", "o")}


@torch.no_grad()
def draw_figure(run: Run, *, ways: int = 5, samples: int = 15, seed: int = 0) -> Figure:
    require_method(run, "relation")
    learner: Any = run.load(transductive=False)
    episode = sample_test_episodes(run, ways, shots=samples, queries=1, seed=seed)
    maps = learner.embed(episode.support.x)
    queries = learner.embed(episode.queries[:, :2])
    support_count = maps.shape[1]
    per_image_state = learner.head.adapt(
        Support(maps, torch.arange(support_count)[None], support_count)
    )
    pairs = learner.head.compute_pair_features(per_image_state, queries)[0]
    figure, axes = create_subplots("Two queries from test classes", 2, 2, (9, 8))
    for row, (embedding_axes, relation_axes) in enumerate(axes):
        is_match = (episode.support.y[0] == episode.targets[0, row]).numpy()
        points = torch.cat([maps[0], queries[0, row : row + 1]]).flatten(1)
        embedded = PCA(2, random_state=0).fit_transform(points)
        for panel, projected in (
            (embedding_axes, embedded[:-1]),
            (relation_axes, PCA(2).fit_transform(pairs[row])),
        ):
            for mask, (name, (colour, marker)) in zip(
                (~is_match, is_match), _STYLES.items(), strict=True
            ):
                panel.scatter(*projected[mask].T, c=colour, marker=marker, label=name)
            panel.set(xticks=(), yticks=())
        embedding_axes.scatter(
            *embedded[-1], c="gold", marker="*", s=260, edgecolors="black", label="Query"
        )
        embedding_axes.set(title="Embeddings of the images", ylabel=f"Query {row + 1}")
        relation_axes.set(title="Pairs, in the relation module's last hidden layer")
    axes[0, 0].legend()
    add_caption(figure, "Each panel shows the first two principal components of its points.")
    return figure
