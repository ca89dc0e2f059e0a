import copy
from dataclasses import replace

import pytest
import torch
from research_helpers import make_pattern_images

from handful import (
    Conv4Maps,
    Embedded,
    EpisodeSampler,
    Maml,
    MetaGan,
    Relation,
    Schedule,
    StridedConv4,
    train,
)
from handful.research.episodes.semi_supervised import SemiSupervisedSampler, WithUnlabelledTasks
from handful.research.figures.metagan_samples import (
    compute_same_task_fraction,
    find_nearest_task_supports,
)
from handful.research.methods import metagan
from handful.research.methods.metagan import (
    compute_fake_losses,
    compute_moment_matching_loss,
    compute_real_losses,
)
from handful.research.networks.generator import SpliceGenerator, TaskGenerator, _splice_maps
from handful.research.networks.shared_statistics import SharedStatistics
from handful.utils.errors import SettingError

DATA = make_pattern_images(class_size=20, image_size=24)
SAMPLER = EpisodeSampler(DATA, 3, 2, 2)
INNER_FACTORIES = {
    "relation": lambda: Embedded(Conv4Maps(1, width=4), Relation((4, 4, 4))),
    "maml": lambda: Maml(StridedConv4(1, width=4), (4,), 3),
}


@pytest.fixture(params=["task", "splice"])
def generator(request):
    return request.param


@pytest.fixture(params=INNER_FACTORIES)
def learner(request, generator):
    return MetaGan(
        INNER_FACTORIES[request.param](), (1, 24, 24), noise=4, width=4, generator=generator
    )


def compute_seeded_loss(learner, episode):
    torch.manual_seed(0)
    return learner.loss(episode)["main"]


@pytest.mark.parametrize("size", [1, 100])
def test_real_and_fake_losses_match_softmax_with_extra_class(size):
    logits = size * torch.tensor([[[1.0, -1, 0.5]], [[-1, -1, -1]]])
    explicit = torch.cat([logits, torch.zeros(2, 1, 1)], 2).double().log_softmax(2)[:, 0]
    torch.testing.assert_close(compute_real_losses(logits), -explicit[:, :3].logsumexp(1).float())
    torch.testing.assert_close(compute_fake_losses(logits), -explicit[:, 3].float())


@pytest.mark.parametrize(
    ("zeroed_loss", "updated_module"), [("main", "generator"), ("generator", "inner")]
)
def test_loss_updates_only_its_parameter_group(learner, zeroed_loss, updated_module, monkeypatch):
    loss = learner.loss
    before = copy.deepcopy(dict(learner.named_parameters()))
    monkeypatch.setattr(
        learner, "loss", lambda e: {k: v * (k != zeroed_loss) for k, v in loss(e).items()}
    )
    train(learner, SAMPLER, Schedule(steps=1), device="cpu")
    changed = {
        k.split(".")[0] for k, v in learner.named_parameters() if not torch.equal(v, before[k])
    }
    assert changed == {updated_module}


def test_fakes_depend_on_supports_but_not_their_order(learner):
    supports = SAMPLER.sample(range(2)).support.x.double()
    fakes = learner.double().eval().generate_fakes(supports, 4)
    torch.testing.assert_close(
        learner.generate_fakes(supports.flip(1), 4), fakes, rtol=0, atol=1e-12
    )
    assert (
        learner.generate_fakes(supports.flip(3), 4) - fakes
    ).abs().max() > 1e-7  # Same range of pixels.


def test_fakes_do_not_update_running_statistics(learner):
    other = copy.deepcopy(learner)
    episode = SAMPLER.sample(range(2))
    torch.nn.init.constant_([*other.generator.decoder.parameters()][-1], 3)
    assert compute_seeded_loss(learner, episode) != compute_seeded_loss(other, episode)
    torch.testing.assert_close(learner.inner.state_dict(), other.inner.state_dict(), rtol=0, atol=0)


def test_fakes_use_batch_statistics_of_real_queries(learner):
    episode = SAMPLER.sample(range(2))
    copies = torch.cat([episode.queries[:, :3], 0.01 * episode.queries[:, 3:]], 1)
    real, fake = learner._discriminate(episode, copies)
    torch.testing.assert_close(fake[:, :3], real[:, :3])


def test_moment_matching_loss_penalises_collapsed_fakes():
    real = torch.randn(2, 30, 5)
    assert compute_moment_matching_loss(real.flip(1), real) == pytest.approx(0, abs=1e-6)
    assert compute_moment_matching_loss(real.mean(1, True).expand_as(real), real) == pytest.approx(
        1, abs=1e-3
    )


def test_maml_inner_loop_includes_real_or_fake_loss():
    inner = INNER_FACTORIES["maml"]().eval()
    support = SAMPLER.sample(range(2)).support
    baseline = inner.adapt(support).weights["classifier.weight"]
    for weight in (0, 1):
        adapted = MetaGan(inner, (1, 24, 24), width=4, weight=weight).eval().adapt(support)
        assert torch.allclose(adapted.weights["classifier.weight"], baseline) == (weight == 0)


def test_unlabelled_images_affect_loss(learner):
    episode = SemiSupervisedSampler(DATA, 3, 1, 2, unlabelled=2).sample(range(2))
    changed = replace(episode, support=replace(episode.support, pool=-episode.support.pool))
    assert compute_seeded_loss(learner, episode) != compute_seeded_loss(learner, changed)


def test_unlabelled_tasks_affect_loss_without_labels(learner):
    episode = WithUnlabelledTasks(SAMPLER, replace(SAMPLER, seed=1)).sample(range(2))
    tasks = episode.unlabelled
    assert not (tasks.support.y.any() or tasks.targets.any() or tasks.support.classes)
    changed = replace(episode, unlabelled=replace(tasks, queries=-tasks.queries))
    assert compute_seeded_loss(learner, episode) != compute_seeded_loss(learner, changed)


def test_maml_ignores_placeholder_labels_of_unlabelled_task():
    learner = INNER_FACTORIES["maml"]()
    support = replace(SAMPLER.sample(range(1)).support, labelled=False)
    torch.testing.assert_close(
        learner.adapt(support).weights["classifier.bias"][0], learner.classifier.bias
    )


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (3, 84, 84), (3, 25, 25), (2,)])
def test_task_generator_output_matches_input_shape(shape):
    fakes = TaskGenerator(shape, 4, 4)(torch.rand(2, 3, *shape), torch.randn(2, 5, 4))
    assert fakes.shape == (2, 5, *shape)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 84, 84), (3, 25, 30)])
@pytest.mark.parametrize("count", [1, 3])
def test_splice_generator_output_matches_input_shape_and_range(shape, count):
    generator = SpliceGenerator(shape, 4, 4)
    supports = 5 + torch.rand(2, count, *shape)
    fakes, error = generator.generate_with_loss(supports, torch.randn(2, 5, generator.noise_size))
    assert fakes.shape == (2, 5, *shape)
    assert 5 <= fakes.min() < fakes.max() <= 6
    assert error.isfinite()


def test_splice_selects_primary_support_round_robin():
    # One channel per support.
    supports = torch.eye(4).view(1, 4, 4, 1, 1).expand(-1, -1, -1, 20, 20)
    blend_fractions = _splice_maps(supports, supports, torch.randn(1, 8, 3))[0].mean((2, 3))
    assert blend_fractions.argmax(1).bincount().tolist() == [2, 2, 2, 2]
    assert ((blend_fractions > 0).sum(1) == 2).all()
    assert 0.55 < blend_fractions.amax(1).min() <= blend_fractions.max() < 0.7


def test_nearest_support_fraction_counts_fakes_of_same_task():
    supports = torch.tensor([[0.0, 1], [10, 11]]).unsqueeze(2)
    fakes = torch.tensor([[0.9, 9], [10.2, 12]]).unsqueeze(2)
    assert find_nearest_task_supports(fakes, supports).tolist() == [[1, 2], [0, 1]]
    assert compute_same_task_fraction(fakes, supports) == 0.75
    assert compute_same_task_fraction(fakes[:1].expand(2, -1, -1), supports) == 0.5


@pytest.mark.parametrize("likeness", [0, 4])
def test_likeness_makes_spliced_fakes_task_specific(likeness):
    options = {"noise": 4, "width": 16, "generator": "splice", "likeness": likeness}
    learner = MetaGan(INNER_FACTORIES["relation"](), (1, 24, 24), **options)
    sampler = EpisodeSampler(make_pattern_images(class_size=20, image_size=24, noise=0.1), 3, 2, 2)
    schedule = Schedule(steps=80, learning_rate=1e-2, precision="float32")
    train(learner, sampler, schedule, device="cpu")
    unseen = make_pattern_images(
        class_count=12, class_size=1, image_size=24, noise=0.1, seed=1
    ).x.unflatten(0, (4, 3))
    assert (compute_same_task_fraction(learner.generate_fakes(unseen, 12), unseen) > 0.75) == bool(
        likeness
    )


@pytest.mark.parametrize(("fakes", "count"), [(0, 6), (2, 2)])
def test_fakes_option_sets_fake_count(fakes, count):
    learner = MetaGan(INNER_FACTORIES["relation"](), (1, 24, 24), width=4, fakes=fakes)
    fake_counts = []
    learner.generator.register_forward_hook(lambda *call: fake_counts.append(call[-1].shape[1]))
    learner.loss(SAMPLER.sample(range(1)))
    assert fake_counts == [count]


@pytest.mark.parametrize(("weight", "bias"), [(0.3, 0), (0, 0), (1, -200)])
def test_precomputed_gradients_match_two_backward_passes(learner, weight, bias, monkeypatch):
    """Includes cases in which the discriminator loss has zero gradient at the fakes."""
    learner.double().weight = weight
    learner.likeness = 0
    torch.nn.init.constant_([*learner.inner.parameters()][-1], bias)
    episode = WithUnlabelledTasks(SAMPLER, replace(SAMPLER, seed=1)).sample(range(2))
    others = episode.unlabelled.map_inputs(torch.Tensor.double)
    episode = replace(episode.map_inputs(torch.Tensor.double), unlabelled=others)

    def compute_gradients():
        torch.manual_seed(0)
        losses = learner.loss(episode)
        return losses, [
            torch.autograd.grad(2 * losses[name], group, retain_graph=True)
            for name, group in learner.groups().items()
        ]

    actual = compute_gradients()
    monkeypatch.setattr(metagan, "precompute_gan_gradients", lambda *losses: losses[:2])
    torch.testing.assert_close(actual, compute_gradients(), rtol=1e-7, atol=1e-10)


def test_gradients_flow_through_shared_statistics():
    norm, real, fake = torch.nn.BatchNorm2d(3).double(), *torch.randn(2, 4, 3, 2, 2).double()

    def normalise_both(real, fake):
        with SharedStatistics() as statistics:
            outputs = norm(real)
            statistics.freeze()
            return outputs + norm(fake)

    torch.testing.assert_close(normalise_both(real, real), 2 * norm(real))
    assert torch.autograd.gradcheck(normalise_both, (real.requires_grad_(), fake.requires_grad_()))


def test_frozen_backbone_normalises_fakes_with_running_statistics():
    learner = MetaGan(INNER_FACTORIES["relation"](), (1, 24, 24), width=4)
    episode = SAMPLER.sample(range(2))
    learner.backbone.eval()
    real, fake = learner._discriminate(episode, episode.queries)
    torch.testing.assert_close(fake, real)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((8,), {"generator": "splice"}, "needs images"),
        ((1, 24, 24), {"generator": "other"}, "task or splice"),
        ((1, 24, 24), {"fakes": -1}, "must not be negative"),
        ((1, 24, 24), {"likeness": -1}, "must not be negative"),
    ],
)
def test_constructor_rejects_invalid_options(shape, options, cause):
    with pytest.raises(SettingError, match=cause):
        MetaGan(INNER_FACTORIES["maml"](), shape, **options)
