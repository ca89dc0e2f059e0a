import pytest
import torch

# Test files run in parallel, and torch is very slow when its threads compete for cores.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)
