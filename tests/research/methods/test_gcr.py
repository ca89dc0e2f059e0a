from dataclasses import replace

import pytest
import torch
from research_helpers import compute_logits, make_gaussian_clusters, make_support
from torch import nn

from handful import EpisodeSampler, Gcr
from handful.research.methods.gcr import sample_combination_weights

DATA = make_gaussian_clusters(class_count=12, feature_count=8, noise=0.3)


def create_prepared_model(classes=12, **options):
    model = Gcr((8,), classes, 6, hidden=16, **options)
    with torch.no_grad():
        model.prepare(DATA.select_rows(DATA.y < classes).iter_batches())
    return model


def test_prepare_initialises_table_to_class_means():
    torch.testing.assert_close(create_prepared_model().table[7], DATA.x[DATA.y == 7].mean(0))


def test_combination_weights_are_convex_within_class():
    members = (torch.tensor([0, 1, 1, 1, 1]) == torch.arange(2)[:, None]).expand(4000, -1, -1)
    weights = sample_combination_weights(members, torch.rand(3, 4000, 1, 5))
    assert (weights >= 0).all()
    assert not weights[~members].any()
    torch.testing.assert_close(weights.sum(2), torch.ones(4000, 2))


def test_combination_sizes_are_uniformly_distributed():
    members = (torch.tensor([0, 1, 1, 1, 1]) == torch.arange(2)[:, None]).expand(4000, -1, -1)
    weights = sample_combination_weights(members, torch.rand(3, 4000, 1, 5))
    sizes = (weights[:, 1] > 0).sum(1).bincount() / 4000
    assert sizes.tolist() == pytest.approx([0, 0.25, 0.25, 0.25, 0.25], abs=0.03)


def test_registration_selects_nearest_table_row():
    model = create_prepared_model()
    model.theta = model.phi = nn.Identity()
    model.table.detach().mul_(10)
    rows = model.table[[9, 2, 4]].detach()
    support = replace(make_support(rows, [0, 1, 2]), x=rows[None], known=True)
    torch.testing.assert_close(model.adapt(support)[0], rows)
    torch.testing.assert_close(model.adapt(replace(support, x=support.x + 0.3))[0], rows)


def test_loss_gradient_reaches_unsampled_rows_and_hallucinator():
    model = create_prepared_model()
    episode = EpisodeSampler(DATA, 5, 2, 3).sample(range(1))
    assert (episode.support.classes >= 6).any()
    model.loss(episode)["main"].backward()
    outside = ~torch.isin(torch.arange(12), episode.support.classes)
    assert model.table.grad[outside].any(1).all()
    assert model.hallucinator[0].weight.grad.any()


@pytest.mark.parametrize("switch", ["hallucinate", "combine"])
def test_synthesis_option_affects_only_novel_classes(switch):
    def compute_loss(data, **options):
        torch.manual_seed(0)
        episode = EpisodeSampler(data, 5, 3, 3).sample(range(2))
        return create_prepared_model(registration=False, **options).loss(episode)["main"]

    base = replace(DATA.select_rows(DATA.y < 6), classes=DATA.classes[:6])
    assert compute_loss(base) == compute_loss(base, **{switch: False})
    assert compute_loss(DATA) != compute_loss(DATA, **{switch: False})


def test_all_components_disabled_reduces_to_prototypes():
    model = create_prepared_model(hallucinate=False, combine=False, registration=False).double()
    support = make_support(torch.randn(4, 8), [0, 1, 0, 1])
    means = (support.x[:, :2] + support.x[:, 2:]) / 2
    torch.testing.assert_close(model.synthesise(support), means)
    torch.testing.assert_close(model.adapt(support), means)


def test_recall_returns_table_rows_or_class_means():
    model = create_prepared_model(classes=8).double()
    support = replace(make_support(torch.randn(2, 8), [0, 1]), classes=torch.tensor([[7, 11]]))
    expected = torch.stack([model.table[7], support.x[0, 1]])
    torch.testing.assert_close(model.recall(support)[0], expected)


def test_extended_appends_rows_and_preserves_weights():
    model = create_prepared_model(classes=8).eval()
    novel = replace(DATA.select_rows(DATA.y >= 8), classes=DATA.classes[8:])
    episode = EpisodeSampler(replace(novel, y=novel.y - 8), 4, 3).sample(range(1))
    extended_model = model.extended(episode.support)
    assert extended_model.table.shape == (12, 8)
    for name, weights in model.state_dict().items():
        assert torch.equal(
            extended_model.state_dict()[name][: len(weights)] if weights.ndim else weights, weights
        )
    logits = compute_logits(model, episode.support, episode.queries)
    rows = extended_model.recall(replace(episode.support, classes=torch.arange(8, 12)[None]))
    torch.testing.assert_close(extended_model.predict(rows, episode.queries), logits)
    assert (logits.argmax(2) == episode.targets).float().mean() > 0.95


def test_extension_steps_reduce_support_loss():
    episode = EpisodeSampler(
        make_gaussian_clusters(feature_count=8, noise=1.5, seed=1), 5, 5
    ).sample(range(20))
    support = episode.support
    losses = []
    for steps in (0, 20):
        torch.manual_seed(0)
        logits = compute_logits(
            create_prepared_model(extension_steps=steps).eval(), support, support.x
        )
        losses.append(nn.functional.cross_entropy(logits.flatten(0, 1), support.y.flatten()))
    assert losses[1] < 0.9 * losses[0]


def test_combination_size_is_limited_by_max_size():
    members = torch.ones(4000, 1, 10, dtype=torch.bool)
    sizes = (sample_combination_weights(members, torch.rand(3, 4000, 1, 10), max_size=4) > 0).sum(2)
    frequencies = sizes.flatten().bincount() / 4000
    assert frequencies.tolist() == pytest.approx([0, 0.25, 0.25, 0.25, 0.25], abs=0.03)
