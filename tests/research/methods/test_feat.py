import pytest
import torch
import torch.nn.functional as F
from research_helpers import compute_logits, make_gaussian_clusters

from handful import EpisodeSampler, Feat

EPISODE = (
    EpisodeSampler(make_gaussian_clusters(), ways=3, shots=2, queries=4, imbalance=1)
    .sample(range(1))
    .map_inputs(torch.Tensor.double)
)


@pytest.fixture
def learner():
    learner = Feat((16,), temperature=4, contrast=0.3, contrast_temperature=9).double().eval()
    for weights in learner.parameters():
        torch.nn.init.normal_(weights, std=0.3)
    return learner


def apply_reference_attention(learner, rows):
    """Apply the learner's weights to `rows` with `nn.MultiheadAttention`."""
    layer = torch.nn.MultiheadAttention(16, 1).double()
    layer.in_proj_weight = learner.queries_keys_values.weight
    layer.out_proj = learner.output
    return learner.norm(rows + layer(rows, rows, rows)[0])


def test_predict_uses_self_attended_prototypes(learner):
    [x] = EPISODE.support.x
    [y] = EPISODE.support.y
    [queries] = EPISODE.queries
    prototypes = apply_reference_attention(
        learner, torch.stack([x[y == label].mean(0) for label in range(3)])
    )
    expected = -torch.cdist(queries, prototypes).square() / 4
    actual = compute_logits(learner, EPISODE.support, EPISODE.queries)[0]
    torch.testing.assert_close(actual.softmax(1), expected.softmax(1))


def test_contrastive_loss_attends_within_each_class(learner):
    [x] = torch.cat([EPISODE.support.x, EPISODE.queries], 1)
    [y] = torch.cat([EPISODE.support.y, EPISODE.targets], 1)
    centres = torch.stack(
        [apply_reference_attention(learner, x[y == label]).mean(0) for label in range(3)]
    )
    contrast = F.cross_entropy(-torch.cdist(x, centres).square() / 9, y)
    logits = compute_logits(learner, EPISODE.support, EPISODE.queries)[0]
    expected = F.cross_entropy(logits, EPISODE.targets[0]) + 0.3 * contrast
    torch.testing.assert_close(learner.loss(EPISODE)["main"], expected)
