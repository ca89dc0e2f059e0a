from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from research_helpers import compute_logits, make_support
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

from handful import DeepBdc, Episode, Frn
from handful.research.episodes import channel_pairs

LABELS = np.array([0, 1, 2, 1, 2, 2])
EXAMPLES, QUERIES = np.split(np.random.default_rng(0).random((10, 7, 2, 2)), [6])


@pytest.fixture(autouse=True, params=["unchunked", "chunked"])
def chunking(request, monkeypatch):
    if request.param == "chunked":
        monkeypatch.setattr(channel_pairs, "_MAX_ENTRIES_PER_CHUNK", 3 * 7 * 7)


def compute_scores(learner):
    support = make_support(EXAMPLES, LABELS)
    queries = torch.tensor(QUERIES)[None]
    return compute_logits(learner.double(), support, queries)[0].detach()


def flatten_positions(maps):
    return np.moveaxis(maps, -3, -1).reshape(-1, 7)


def test_frn_logits_match_ridge_reconstruction_error():
    learner = Frn(penalty=0.5, scale=3).double()
    expected = np.empty((4, 3))
    learner.gain.log_factor.data.fill_(np.log(1.2))
    for query, label in np.ndindex(4, 3):
        pool = flatten_positions(EXAMPLES[label == LABELS])
        target = flatten_positions(QUERIES[query])
        fit = Ridge(alpha=len(pool) / 7 * 0.5, fit_intercept=False).fit(pool.T, target.T)
        expected[query, label] = -3 * np.square(1.2 * fit.coef_ @ pool - target).sum(1).mean()
    np.testing.assert_allclose(compute_scores(learner), expected)


def test_frn_orthogonality_loss_matches_pairwise_products():
    labels = np.arange(6) % 3
    targets = torch.tensor([[0, 1, 2, 0]])
    episode = Episode(make_support(EXAMPLES, labels), torch.tensor(QUERIES)[None], targets)
    pools = [
        flatten_positions(EXAMPLES[labels == label]) / np.linalg.norm(EXAMPLES)
        for label in range(3)
    ]
    overlap = sum(np.square(a @ b.T).sum() for a, b in combinations(pools, 2))
    learner = Frn(orthogonality=2).double()
    classification_loss = F.cross_entropy(
        compute_logits(learner, episode.support, episode.queries)[0], targets[0]
    )
    assert (learner.loss(episode)["main"] - classification_loss).item() == pytest.approx(
        2 * overlap
    )


def compute_bdc_vector(maps):
    channels = maps.reshape(7, 4)
    centring = np.eye(7) - 1 / 7
    distances = np.sqrt(3 / 8 * cdist(channels, channels, "sqeuclidean") + 1e-5)
    return (centring @ distances @ centring)[np.triu_indices(7)]


@pytest.mark.parametrize("similarity", ["distance", "product"])
def test_deepbdc_logits_match_double_centred_distances(similarity):
    examples, queries = (np.array([*map(compute_bdc_vector, maps)]) for maps in (EXAMPLES, QUERIES))
    prototypes = np.array([examples[label == LABELS].mean(0) for label in range(3)])
    expected = queries @ prototypes.T
    if similarity == "distance":
        expected = np.square(queries).sum(1)[:, None] - cdist(queries, prototypes, "sqeuclidean")
    actual = compute_scores(DeepBdc((7, 2, 2), similarity=similarity, scale=3))
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_deepbdc_gradients_are_finite_for_identical_channels():
    learner = DeepBdc((7, 2, 2), channels=3)
    maps = torch.zeros(1, 2, 7, 2, 2, requires_grad=True)
    state = learner.adapt(make_support(EXAMPLES, LABELS).map_inputs(torch.Tensor.float))
    learner.predict(state, maps).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (maps, *learner.parameters()))


def test_deepbdc_channels_option_reduces_matrix_size():
    support = make_support(EXAMPLES, LABELS).map_inputs(torch.Tensor.float)
    weights, _ = DeepBdc((7, 2, 2), channels=3).adapt(support)
    assert weights.shape == (1, 3, 3, 3)
