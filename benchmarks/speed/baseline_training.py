"""Training steps of easyfsl and higher on preallocated Omniglot-sized tensors."""

import higher
import torch
import torch.nn.functional as F
from easyfsl.methods import (
    FEAT,
    MatchingNetworks,
    PrototypicalNetworks,
    RelationNetworks,
    matching_networks,
)
from easyfsl.modules import MultiHeadAttention
from torch import nn


def build_block(in_channels, padding=1, pool=True):
    layers = [nn.Conv2d(in_channels, 64, 3, padding=padding), nn.BatchNorm2d(64), nn.ReLU()]
    if pool:
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers)


def build_conv4():
    return nn.Sequential(
        build_block(1), build_block(64), build_block(64), build_block(64), nn.Flatten()
    )


def build_relation_net():
    backbone = nn.Sequential(
        build_block(1, 0),
        build_block(64, 0),
        build_block(64, pool=False),
        build_block(64, pool=False),
    )
    score = (nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())
    module = nn.Sequential(build_block(128), build_block(64), *score)
    model = RelationNetworks(backbone, feature_dimension=64, relation_module=module)
    return model, lambda scores, targets: F.mse_loss(scores, F.one_hot(targets).float())


def build_matching_net():
    # easyfsl runs one attention step per example; the recipe runs three.
    matching_networks.range = lambda count: range(3)
    return MatchingNetworks(build_conv4(), feature_dimension=64), F.nll_loss


def build_feat():
    # easyfsl has no contrastive loss, so handful computes more per step.
    return FEAT(build_conv4(), attention_module=MultiHeadAttention(1, 64, 64, 64)), F.cross_entropy


def build_maml_net():
    blocks = [
        (nn.Conv2d(in_channels, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.ReLU())
        for in_channels in (1, 64, 64, 64)
    ]
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 5))
    return nn.Sequential(
        *(layer for layers in (*blocks, head) for layer in layers)
    ), F.cross_entropy


# By recipe: the third-party model of the same architecture, and its loss.
BASELINE_BUILDERS = {
    "protonet-omniglot": lambda: (PrototypicalNetworks(build_conv4()), F.cross_entropy),
    "matching-fce-omniglot": build_matching_net,
    "relation-omniglot": build_relation_net,
    "feat-omniglot": build_feat,
    "maml-omniglot": build_maml_net,
}


def create_third_party_step(recipe, schedule, device):
    """Return a function that runs one step with the episode shape of the recipe's `schedule`."""
    model, criterion = BASELINE_BUILDERS[recipe]()
    optimiser = torch.optim.Adam(model.to(device).parameters())
    inner_optimiser = torch.optim.SGD(model.parameters(), 0.4)
    labels, targets = (
        torch.arange(schedule.ways, device=device).repeat(n)
        for n in (schedule.shots, schedule.queries)
    )
    examples, queries = (
        torch.rand(len(rows), 1, 28, 28, device=device) for rows in (labels, targets)
    )

    def run_step():
        optimiser.zero_grad()
        for _ in range(schedule.tasks):
            if recipe == "maml-omniglot":
                with higher.innerloop_ctx(model, inner_optimiser, copy_initial_weights=False) as (
                    adapted_model,
                    differentiable_optimiser,
                ):
                    differentiable_optimiser.step(criterion(adapted_model(examples), labels))
                    loss = criterion(adapted_model(queries), targets)
            else:
                model.process_support_set(examples, labels)
                loss = criterion(model(queries), targets)
            loss.backward()
        optimiser.step()
        loss.item()

    return run_step
