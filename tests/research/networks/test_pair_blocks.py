import copy
from contextlib import nullcontext

import pytest
import torch

from handful import Relation
from handful.research.networks import conv4, pair_blocks
from handful.research.networks.shared_statistics import SharedStatistics


@pytest.mark.parametrize("side", [4, 5, 11])
@pytest.mark.parametrize("shared", [False, True])
def test_outputs_gradients_and_statistics_match_standard_layers(side, shared, monkeypatch):
    head = Relation((3, side, side)).double()
    inputs = [torch.randn(2, n, 3, side, side).double().add(1).requires_grad_() for n in (4, 5, 2)]

    def compute_results(head):
        with SharedStatistics() if shared else nullcontext() as statistics:
            logits = head.predict(inputs[0], inputs[1])
            if shared:
                statistics.freeze()
            logits = torch.cat([logits, head.predict(inputs[0], inputs[2])], 1)
        gradients = torch.autograd.grad(logits.square().sum(), [*inputs, *head.parameters()])
        return logits, gradients, {k: v for k, v in head.state_dict().items() if "running" in k}

    actual = compute_results(copy.deepcopy(head))
    for module in (conv4, pair_blocks):
        monkeypatch.setattr(module, "is_training_on_cpu", lambda *_: False)
    torch.testing.assert_close(actual, compute_results(head), rtol=1e-9, atol=1e-12)
