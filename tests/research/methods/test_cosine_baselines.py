from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from research_helpers import compute_logits as logits_of
from research_helpers import make_gaussian_clusters, make_support

from handful import BaselinePlusPlus, EpisodeSampler, MetaBaseline, Schedule, train
from handful.utils.errors import SettingError

LABELS = torch.tensor([0, 1, 1, 1, 2, 2, 2, 2])


def test_baseline_plus_plus_adaptation_matches_torch_sgd():
    examples = torch.randn(8, 6).double()
    queries = torch.randn(5, 6).double()

    def compute_logits(rows):
        return 4 * F.cosine_similarity(rows[:, None], vectors, dim=2)

    means = [F.normalize(examples)[label == LABELS].mean(0) for label in range(3)]
    vectors = F.normalize(torch.stack(means)).requires_grad_()
    before = compute_logits(queries).detach()
    optimiser = torch.optim.SGD([vectors], 0.05, momentum=0.9)
    for _ in range(20):
        optimiser.zero_grad()
        F.cross_entropy(compute_logits(examples), LABELS, 1 / LABELS.bincount().double()).backward()
        optimiser.step()
    learner = BaselinePlusPlus(scale=4, steps=20, rate=0.05)
    actual = logits_of(learner, make_support(examples, LABELS), queries[None])[0]
    torch.testing.assert_close(actual, compute_logits(queries))
    assert (actual - before).abs().max() > 0.5


def test_baseline_plus_plus_trains_on_data_set_labels():
    data = make_gaussian_clusters(class_count=10)
    learner = BaselinePlusPlus((16,), 10)
    sampler = EpisodeSampler(data, ways=3, queries=2)
    train(learner, sampler, Schedule(steps=100, learning_rate=0.01), device="cpu")
    predictions = (data.x @ F.normalize(learner.classifier.weight).T).argmax(1)
    assert (predictions == data.y).float().mean() > 0.95


def test_baseline_plus_plus_loss_requires_class_count():
    sampler = EpisodeSampler(make_gaussian_clusters(), ways=3, queries=2)
    with pytest.raises(SettingError, match="number of classes"):
        BaselinePlusPlus().loss(sampler.sample(range(1)))


def test_baseline_plus_plus_centre_removes_feature_offset():
    data = make_gaussian_clusters()
    scores = []
    for offset in (0, 5):
        torch.manual_seed(0)
        sampler = EpisodeSampler(replace(data, x=data.x + offset))
        learner = BaselinePlusPlus((16,), 10, steps=0, centre=True)
        losses = learner.loss(episode := sampler.sample(range(1)))
        train(learner, sampler, Schedule(steps=100), device="cpu")
        scores.append((losses, logits_of(learner, episode.support, episode.queries)))
    torch.testing.assert_close(*scores, atol=0.01, rtol=0)


def test_meta_baseline_uses_cosine_to_unnormalised_class_means():
    examples = torch.randn(8, 6).double() * torch.arange(1, 9)[:, None]
    queries = torch.randn(5, 6).double()
    means = torch.stack([examples[label == LABELS].mean(0) for label in range(3)])
    actual = logits_of(MetaBaseline(), make_support(examples, LABELS), queries[None])[0]
    torch.testing.assert_close(actual, 10 * F.cosine_similarity(queries[:, None], means, dim=2))


def test_meta_baseline_scale_option_multiplies_learned_factor():
    learner = MetaBaseline(scale=2)
    doubled = MetaBaseline(scale=4)
    train(
        learner,
        EpisodeSampler(make_gaussian_clusters()),
        Schedule(steps=20, learning_rate=0.05),
        device="cpu",
    )
    doubled.load_state_dict(learner.state_dict())
    assert doubled.scale() == 2 * learner.scale() > 8
