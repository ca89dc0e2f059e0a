import pytest
import torch
from research_helpers import make_gaussian_clusters

from benchmarks.speed.baseline_recurrent import use_reference_recurrence
from handful import EpisodeSampler, Mann, evaluate
from handful.research.networks.lru_memory import select_least_used_rows


@pytest.fixture
def learner():
    return Mann((16,), 5, hidden=12, rows=8, width=6, heads=2).eval()


@pytest.fixture
def sequence():
    return torch.randn(2, 9, 16), torch.randint(5, (2, 9))


def test_label_affects_only_later_steps(learner, sequence):
    x, y = sequence
    changed = y.clone()
    changed[:, 4] = (y[:, 4] + 1) % 5
    before = learner.run(x, y)[0]
    after = learner.run(x, changed)[0]
    assert torch.equal(before[:, :5], after[:, :5])
    assert not torch.allclose(before[:, 5], after[:, 5])


def test_least_used_rows_are_distinct_on_ties():
    assert sorted(select_least_used_rows(torch.zeros(1, 6), 3)[0].sum(0).tolist()) == [
        0,
        0,
        0,
        1,
        1,
        1,
    ]
    assert select_least_used_rows(torch.tensor([[3.0, 1, 2, 0]]), 2).argmax(2).tolist() == [[3, 1]]


@pytest.mark.parametrize(("gate", "written"), [(-50, [2, 6]), (50, [0, 2])])
def test_write_gate_selects_least_used_or_last_read_rows(learner, gate, written):
    with torch.no_grad():
        learner.access.bias.view(2, -1)[:, -1] = gate
    memory = learner.create_memory(torch.zeros(1))._replace(
        rows=torch.ones(1, 8, 6),
        usage=torch.tensor([[5.0, 5, 0, 5, 5, 5, 1, 5]]),
        read_weights=torch.eye(8)[[0, 0]][None],
    )
    after = learner.step(memory, torch.randn(1, 48))
    assert (after.rows[0] != 1).any(1).nonzero().flatten().tolist() == written
    assert after.rows[0, 2].abs().max() < 1  # The least used row was cleared first.
    assert after.usage.sum().item() == pytest.approx(0.95 * 31 + 2 + 2)


def compute_logits_and_gradients(learner, logits, y):
    loss = torch.nn.functional.cross_entropy(logits.mT, y)
    return logits, torch.autograd.grad(loss, list(learner.parameters()), retain_graph=True)


@pytest.mark.parametrize("steps", [1, 9])
def test_manual_backward_matches_autograd(learner, sequence, steps):
    learner = learner.double().train()
    x = sequence[0][:, :steps].double().requires_grad_()
    y = sequence[1][:, :steps]
    with use_reference_recurrence():
        expected = learner.compute_training_logits(x, y)
    for logits in (learner.compute_training_logits(x, y), learner.run(x, y)[0]):
        torch.testing.assert_close(
            *(compute_logits_and_gradients(learner, result, y) for result in (logits, expected))
        )
        torch.testing.assert_close(
            *(
                torch.autograd.grad(result.sum(), x, retain_graph=True)
                for result in (logits, expected)
            )
        )


def test_mixed_precision_gradients_match_float32(learner, sequence):
    x, y = sequence
    expected = compute_logits_and_gradients(learner, learner.compute_training_logits(x, y), y)[1]
    with torch.autocast("cpu", torch.bfloat16):
        logits = learner.compute_training_logits(x, y).float()
        assert learner.predict(learner.run(x, y)[1], x).isfinite().all()
    for actual, exact in zip(
        compute_logits_and_gradients(learner, logits, y)[1], expected, strict=True
    ):
        assert 0 < (actual - exact).norm() < 0.05 * exact.norm()


def test_memory_is_reset_between_episodes(learner, sequence):
    first = learner.run(*sequence)[0]
    learner.run(torch.randn(2, 9, 16), sequence[1])
    assert torch.equal(learner.run(*sequence)[0], first)


def test_predict_matches_next_sequence_step(learner, sequence):
    x, y = sequence
    logits = learner.predict(learner.run(x[:, :-1], y[:, :-1])[1], x[:, -1:])
    torch.testing.assert_close(logits, learner.run(x, y)[0][:, -1:])


@pytest.mark.parametrize("imbalance", [None, 1.0])
def test_assess_reports_accuracy_by_occurrence(learner, monkeypatch, imbalance):
    def predict_correctly_from_third_occurrence(x, y):
        labels = torch.nn.functional.one_hot(y, 5).float()
        return torch.where(
            (labels.cumsum(1) * labels).sum(2, keepdim=True) >= 3, labels, -labels
        ), learner.create_memory(x)

    monkeypatch.setattr(learner, "run", predict_correctly_from_third_occurrence)
    learner.mark_trained()
    actual = evaluate(
        learner, EpisodeSampler(make_gaussian_clusters(), imbalance=imbalance), 20, "cpu"
    ).metrics
    assert actual == {f"appearance_{n}": float(n >= 3) for n in (1, 2, 3, 4, 5, 10)}


def test_chunked_queries_match_unchunked(learner, sequence, monkeypatch):
    memory = learner.run(*sequence)[1]
    queries = torch.randn(2, 7, 16)
    expected = learner.predict(memory, queries)
    monkeypatch.setattr("handful.research.methods.mann._MAX_MEMORY_COPIES", 6)
    torch.testing.assert_close(learner.predict(memory, queries), expected)
