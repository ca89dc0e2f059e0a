import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from research_helpers import make_indexed_dataset

from handful import EpisodeSampler, LabelledSet
from handful.research.episodes.randomness import draw_distinct, draw_uniforms
from handful.utils.errors import InputError, SettingError


@given(
    sizes=st.lists(st.integers(7, 30), min_size=4, max_size=9),
    ways=st.integers(2, 4),
    shots=st.integers(1, 3),
    queries=st.integers(1, 4),
    imbalance=st.sampled_from([None, 1e-4, 0.3, 2.0]),
    seed=st.integers(0, 99),
)
def test_episodes_have_distinct_rows_and_consistent_labels(
    sizes, ways, shots, queries, imbalance, seed
):
    data = make_indexed_dataset(sizes)
    batch = EpisodeSampler(data, ways, shots, queries, imbalance, seed).sample(range(3, 9))
    rows = torch.cat([batch.support.x, batch.queries], 1)[..., 0].long()
    labels = torch.cat([batch.support.y, batch.targets], 1)
    assert rows.shape == (6, ways * (shots + queries))
    assert torch.equal(data.y[rows], batch.support.classes.gather(1, labels))
    for episode in range(6):
        assert len(rows[episode].unique()) == rows.shape[1]
        assert len(batch.support.classes[episode].unique()) == ways
        assert batch.support.y[episode].bincount().tolist() == [shots] * ways
        assert imbalance or batch.targets[episode].bincount().tolist() == [queries] * ways


@pytest.mark.parametrize("imbalance", [None, 2.0])
def test_episode_depends_only_on_seed_and_index(imbalance):
    data = make_indexed_dataset([20, 25, 30, 60, 22, 90])
    sampler = EpisodeSampler(data, imbalance=imbalance)
    batched = sampler.sample(range(40)).queries
    assert torch.equal(batched[17:18], sampler.sample(range(17, 18)).queries)
    assert torch.equal(batched, torch.cat([b.queries for b in sampler.iter_batches(range(40), 7)]))
    other = EpisodeSampler(data, imbalance=imbalance, seed=1).sample(range(40)).queries
    assert not torch.equal(batched, other)


def test_classes_labels_rows_and_query_order_are_uniform():
    episode_indices = EpisodeSampler(make_indexed_dataset([20] * 8)).sample_indices(range(1000))
    class_and_label = episode_indices.classes * 5 + torch.arange(5)
    position_and_label = torch.arange(75) * 5 + episode_indices.labels[:, 5:]
    for cells in (class_and_label, position_and_label, episode_indices.rows[:, :5]):
        assert scipy.stats.chisquare(cells.flatten().bincount()).pvalue > 0.001


def test_draw_distinct_is_uniform_over_permutations():
    draws = draw_distinct(draw_uniforms(0, "test", range(6000), 3), 4)
    _, counts = np.unique(draws, axis=0, return_counts=True)
    assert len(counts) == 24
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_imbalanced_query_counts_follow_dirichlet_distribution():
    labels = (
        EpisodeSampler(make_indexed_dataset([100] * 6), imbalance=2)
        .sample_indices(range(4000))
        .labels[:, 5:]
    )
    proportions = torch.nn.functional.one_hot(labels).double().mean(1).numpy()
    np.testing.assert_allclose(proportions.mean(0), 0.2, atol=0.01)
    np.testing.assert_allclose(proportions.var(0), scipy.stats.dirichlet([2] * 5).var(), rtol=0.1)


def test_sampler_rejects_undersized_class():
    with pytest.raises(InputError, match=r"needs 16 images.*'2' has 9"):
        EpisodeSampler(make_indexed_dataset([20, 20, 9, 20, 20]))


def test_sampler_rejects_fewer_classes_than_ways():
    with pytest.raises(InputError, match="need 5 classes, but there are only 3"):
        EpisodeSampler(make_indexed_dataset([20] * 3))


@pytest.mark.parametrize(
    "invalid_option", [{"ways": 1}, {"shots": 0}, {"imbalance": 0}, {"seed": -1}]
)
def test_sampler_rejects_invalid_option(invalid_option):
    with pytest.raises(SettingError, match=next(iter(invalid_option))):
        EpisodeSampler(make_indexed_dataset([20] * 5), **invalid_option)


def test_from_dataset_reads_inputs_and_encodes_labels():
    inputs, labels = torch.randn(12, 3, 4, 4), torch.tensor([7, 0, 3] * 4)
    data = LabelledSet.from_dataset(torch.utils.data.TensorDataset(inputs, labels))
    assert data.classes == ("0", "3", "7")
    assert data.y.tolist() == [2, 0, 1] * 4
    assert torch.equal(data.x, inputs)
