import torch
from research_helpers import make_gaussian_clusters, make_pattern_images

from handful import EpisodeSampler, LabelledSet
from handful.research.episodes.augment import ShiftAndFlip, TaskMixing, shift_and_flip
from handful.research.episodes.sampler import RowSampler


def concatenate_inputs(episode):
    return torch.cat([episode.support.x, episode.queries], 1)


def make_one_hot_sampler():
    """Create a sampler whose row i is the i-th unit vector, so a blend equals its weights."""
    return EpisodeSampler(LabelledSet.from_arrays(torch.eye(40), torch.arange(40) % 5), queries=3)


def test_task_mixing_preserves_labels_and_blends_two_images_of_episode():
    sampler = make_one_hot_sampler()
    plain, mixed = sampler.sample(range(200)), TaskMixing(sampler, 0, off=0).sample(range(200))
    assert torch.equal(plain.targets, mixed.targets)
    assert torch.equal(plain.support.y, mixed.support.y)
    assert ((concatenate_inputs(mixed) > 0).sum(2) == 2).all()
    in_episode = concatenate_inputs(plain).sum(1, keepdim=True)
    torch.testing.assert_close((concatenate_inputs(mixed) * in_episode).sum(2), torch.ones(200, 20))
    original_weights = (concatenate_inputs(plain) * concatenate_inputs(mixed)).sum(2)
    assert 0.5 <= original_weights.min() < 0.51
    assert abs(original_weights.mean() - 0.75) < 0.01


def test_task_mixing_follows_on_off_schedule():
    sampler = make_one_hot_sampler()
    indices = range(4998, 5011)
    changed = concatenate_inputs(TaskMixing(sampler).sample(indices)) != concatenate_inputs(
        sampler.sample(indices)
    )
    assert changed.flatten(1).any(1).int().tolist() == [0, 0, 1, 1, 1, 1, 0, 1, 1, 1, 1, 0, 1]


def test_shift_and_flip_applies_selected_offsets_and_flips():
    image = torch.arange(1.0, 10).view(1, 1, 3, 3)
    random_values = torch.tensor([[0.5, 0.5, 0.9], [0.0, 0.9, 0.9], [0.5, 0.5, 0.1]])
    unchanged, shifted, flipped = shift_and_flip(
        image.expand(3, -1, -1, -1), random_values, 1, flip=True
    )
    assert torch.equal(unchanged, image[0])
    assert shifted[0].tolist() == [[0, 0, 0], [2, 3, 0], [5, 6, 0]]
    assert torch.equal(flipped, image[0].flip(2))


def test_augmentation_is_independent_of_batch_boundaries():
    sampler = EpisodeSampler(make_pattern_images(), queries=2)
    episodes = TaskMixing(ShiftAndFlip(sampler), start=0)
    assert torch.equal(episodes.sample(range(6)).queries[3:], episodes.sample(range(3, 6)).queries)
    rows = ShiftAndFlip(RowSampler(make_pattern_images()))
    assert torch.equal(rows.sample(range(6)).x[3:], rows.sample(range(3, 6)).x)
    assert not torch.equal(rows.sample(range(6)).x, rows.source.sample(range(6)).x)


def test_task_mixing_without_queries_changes_only_supports():
    sampler = EpisodeSampler(make_gaussian_clusters())
    plain, mixed = (
        source.sample(range(3)) for source in (sampler, TaskMixing(sampler, 0, queries=False))
    )
    assert torch.equal(mixed.queries, plain.queries)
    assert (mixed.support.x != plain.support.x).all()
