import pytest
import torch
from research_helpers import make_indexed_dataset, make_pattern_images

from handful.research.episodes.attributes import AttributeSampler
from handful.research.episodes.novel import BaseAndNovelSampler, FixedShotSampler, NovelAugmentation
from handful.research.episodes.semi_supervised import SemiSupervisedSampler
from handful.utils.errors import InputError


def collect_row_indices(*tensors):
    return {int(row) for tensor in tensors for row in tensor.flatten()}


def test_semi_supervised_sampler_splits_classes_into_disjoint_subsets():
    data = make_indexed_dataset([30, 40, 50, 30])
    sampler = SemiSupervisedSampler(data, 3, 2, 4, unlabelled=5, partitions=range(3, 4))
    batch, labelled = sampler.sample(range(300)), sampler.get_training_data()
    assert labelled.y.bincount().tolist() == [12, 16, 20, 12]
    assert collect_row_indices(batch.support.x, batch.queries) == collect_row_indices(labelled.x)
    assert collect_row_indices(batch.support.pool) == collect_row_indices(
        data.x
    ) - collect_row_indices(labelled.x)
    for pool, classes in zip(batch.support.pool[..., 0].long(), batch.support.classes, strict=True):
        assert data.y[pool.unique()].bincount(minlength=4)[classes].tolist() == [5, 5, 5]


def test_semi_supervised_sampler_cycles_through_ten_partitions():
    sampler = SemiSupervisedSampler(make_indexed_dataset([30] * 3), 3, 2, 4, unlabelled=18)
    pools = [
        frozenset(collect_row_indices(pool)) for pool in sampler.sample(range(20)).support.pool
    ]
    assert len(set(pools)) == 10
    assert pools[:10] == pools[10:]
    assert collect_row_indices(sampler.sample(range(13, 14)).support.pool) == pools[3]


@pytest.mark.parametrize(
    ("queries", "unlabelled", "message"), [(15, 5, "40%.* has 8"), (3, 13, "has 12")]
)
def test_semi_supervised_sampler_rejects_undersized_subset(queries, unlabelled, message):
    with pytest.raises(InputError, match=message):
        SemiSupervisedSampler(
            make_indexed_dataset([20] * 5), queries=queries, unlabelled=unlabelled
        )


@pytest.mark.parametrize("imbalance", [None, 2.0])
@pytest.mark.parametrize("draw", [0, 2])
def test_fixed_shots_are_always_supports_and_never_queries(draw, imbalance):
    data = make_indexed_dataset([9, 12, 20, 10])
    batch = FixedShotSampler(data, 3, 2, 4, imbalance, draw=draw).sample(range(300))
    shots = collect_row_indices(
        *(data.x[data.y == label][2 * draw : 2 * draw + 2] for label in range(4))
    )
    assert collect_row_indices(batch.support.x) == shots
    assert collect_row_indices(batch.queries) == collect_row_indices(data.x) - shots
    assert torch.equal(
        data.y[batch.queries[..., 0].long()], batch.support.classes.gather(1, batch.targets)
    )


@pytest.mark.parametrize("shots", [1, 2, 5])
def test_novel_shots_are_divided_between_supports_and_queries(shots):
    data = make_indexed_dataset([20, 20, shots])
    batch = BaseAndNovelSampler(data, 3, 5, 5, base_classes=2).sample(range(20))
    for episode in range(20):
        for label, class_id in enumerate(batch.support.classes[episode]):
            supports = collect_row_indices(
                batch.support.x[episode][batch.support.y[episode] == label]
            )
            queries = collect_row_indices(batch.queries[episode][batch.targets[episode] == label])
            assert supports | queries <= collect_row_indices(data.x[data.y == class_id])
            assert len(supports | queries) == (shots if class_id == 2 else 10)
            assert bool(supports & queries) == (class_id == 2 and shots == 1)


def test_novel_augmentation_changes_only_novel_images():
    sampler = BaseAndNovelSampler(make_pattern_images(), queries=3, base_classes=5)
    plain, augmented = (
        sampler.sample(range(9)),
        NovelAugmentation(sampler, 5, 3, True).sample(range(9)),
    )
    changed = (plain.queries != augmented.queries).flatten(2).any(2)
    novel = plain.support.classes.gather(1, plain.targets) >= 5
    assert not changed[~novel].any()
    assert changed[novel].float().mean() > 0.9


def test_attribute_support_contains_classes_of_sampled_images():
    data = make_indexed_dataset([5] * 40)
    episode = AttributeSampler(data, torch.arange(40.0)[:, None], images=8).sample(range(1))
    classes = data.y[episode.queries[0, :, 0].long()]
    assert episode.support.ways == len(classes.unique())
    assert torch.equal(episode.support.x[0, episode.targets[0], 0].long(), classes)
