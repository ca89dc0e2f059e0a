import pytest
import torch
from research_helpers import compute_logits

from handful import Conv4Maps, Embedded, Episode, Relation, Support


def create_random_maps(*shape):
    return torch.randn(*shape, 4, 5, 5, dtype=torch.float64)


def create_batched_support(x, labels):
    return Support(x, torch.tensor([labels]).expand(len(x), -1), max(labels) + 1)


def test_factorised_convolution_matches_concatenated_pairs():
    head = Relation((4, 5, 5)).double()
    classes = create_random_maps(2, 3).requires_grad_()
    queries = create_random_maps(2, 6).requires_grad_()
    sides = torch.broadcast_tensors(classes[:, None], queries[:, :, None])
    pairs = head.second(head.first(torch.cat(sides, 3).flatten(0, 2)))
    concatenated = head.score(head.hidden(pairs.flatten(1)).relu()).view(2, 6, 3)
    inputs = [classes, queries, *head.parameters()]
    results = [
        (logits, torch.autograd.grad((1e3 * logits).square().sum(), inputs))
        for logits in (head.predict(classes, queries), concatenated)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("channels", "side", "map_side", "hidden_inputs"), [(3, 84, 19, 576), (1, 28, 5, 64)]
)
def test_layer_sizes_match_paper(channels, side, map_side, hidden_inputs):
    features = Conv4Maps(channels)(torch.randn(2, channels, side, side))
    assert features.shape[1:] == (64, map_side, map_side)
    head = Relation(features.shape[1:])
    assert head.hidden.in_features == hidden_inputs
    assert head.predict(features[None], features[None]).shape == (1, 2, 2)


@pytest.mark.parametrize(("aggregate", "factor"), [("sum", 2), ("mean", 1), ("scaled-mean", 1)])
def test_duplicate_supports_scale_only_sum_aggregation(aggregate, factor):
    learner = Embedded(Conv4Maps(1, width=4), Relation((4, 5, 5), aggregate=aggregate)).eval()
    images = torch.randn(1, 2, 1, 28, 28)
    twice = learner.adapt(create_batched_support(torch.cat([images, images], 1), [0, 1, 0, 1]))
    torch.testing.assert_close(
        twice, factor * learner.adapt(create_batched_support(images, [0, 1]))
    )


def test_default_aggregation_and_loss_match_paper():
    head = Relation((4, 5, 5)).double()
    support = create_batched_support(create_random_maps(1, 6), [0, 1] * 3)
    episode = Episode(support, create_random_maps(1, 2), torch.tensor([[1, 0]]))
    loss = head.loss(episode)["main"]
    torch.testing.assert_close(head.adapt(support)[0, 1], support.x[0, 1::2].sum(0))
    errors = compute_logits(head, support, episode.queries).sigmoid() - torch.tensor(
        [[0, 1], [1, 0]]
    )
    torch.testing.assert_close(loss, errors.square().mean())


def test_transductive_evaluation_matches_training_mode():
    learner = Embedded(Conv4Maps(1, width=4), Relation((4, 5, 5), transductive=True)).double()
    support = create_batched_support(torch.randn(1, 3, 1, 28, 28).double(), [0, 1, 2])
    queries = torch.randn(1, 6, 1, 28, 28).double()
    expected = compute_logits(learner.train(), support, queries)
    torch.testing.assert_close(compute_logits(learner.eval(), support, queries), expected)
