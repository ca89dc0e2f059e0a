import pytest
import torch

from handful.research.networks.lstm import backpropagate_lstm_step, step_lstm, tanh


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tanh_matches_torch_across_magnitudes(dtype):
    x = torch.logspace(-3, 38, 500, dtype=dtype)
    x = torch.cat([x, -x, torch.zeros(1, dtype=dtype)])
    torch.testing.assert_close(tanh(x), x.tanh(), atol=2e-7, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("dim", [0, 1])
def test_manual_backward_matches_autograd(dim):
    preactivations, cell = (
        torch.randn(n, 5).double().movedim(0, dim).requires_grad_() for n in (12, 3)
    )
    *results, saved = step_lstm(preactivations, cell, dim)
    output_gradients = [torch.randn_like(result) for result in results]
    with torch.no_grad():
        actual = backpropagate_lstm_step(saved, *output_gradients, dim)
    torch.testing.assert_close(
        actual, torch.autograd.grad(results, (preactivations, cell), output_gradients)
    )
