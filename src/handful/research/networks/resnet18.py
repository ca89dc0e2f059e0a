"""The standard ResNet-18 without its classifier, untrained."""

import torch
import torchvision
from torch import Tensor, nn


class ResNet18(nn.Module):
    """Maps images of about 224 px to 512 features. Greyscale is expanded to three channels.

    Example:
        >>> import torch
        >>> ResNet18()(torch.rand(2, 3, 64, 64)).shape
        torch.Size([2, 512])
    """

    def __init__(self, channels: int = 3) -> None:
        super().__init__()
        self.network = torchvision.models.resnet18()
        self.network.fc = nn.Identity()
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.expand(-1, 3, -1, -1))
