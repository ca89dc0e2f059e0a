"""MetaGAN's generators, which produce a task's fake inputs from noise and its support set.

Shapes: E tasks, S supports, n fakes.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.modes import promote_to_float32
from handful.research.episodes.ops import take_rows
from handful.research.networks.conv4 import StridedConv4, initialise_he_normal
from handful.research.networks.mlp import Mlp
from handful.utils.errors import require

_PATCH_SIZE = 4  # Side, in pixels, of the patch that one position of an encoded support covers.
_SPLICE_NOISE_SIZE = (
    3  # Noise dimensions that select a splice: two support indices and the cut angle.
)
# Distance of the cut from the image centre, and width of its blend, in units of half the image
# side.
_CUT_OFFSET = 0.15
_BLEND_WIDTH = 0.06


class TaskGenerator(nn.Module):
    """The paper's generator, conditioned on the mean encoding of the task's supports.

    It generates images [C, H, W] with a DCGAN decoder, or vectors [D] with an MLP.
    """

    def __init__(self, shape: tuple[int, ...], noise_size: int, width: int) -> None:
        super().__init__()
        self.shape = shape
        self.noise_size = noise_size
        self.encoder: nn.Module
        if len(shape) == 1:
            self.encoder = Mlp(shape[0], width=width)
            self.decoder = nn.Sequential(
                Mlp(noise_size + width, width=width), nn.Linear(width, shape[0])
            )
        else:
            self.encoder = StridedConv4(shape[0], width=width)
            self.decoder = _build_image_decoder(noise_size + width, width, shape)

    def forward(self, supports: Tensor, noise: Tensor) -> Tensor:
        """Generate fakes [E, n, ...] from `supports` [E, S, ...] and `noise` [E, n, noise_size]."""
        task = self.encoder(supports.flatten(0, 1)).unflatten(0, supports.shape[:2]).mean(1, True)
        codes = torch.cat([noise, task.expand(-1, noise.shape[1], -1)], 2)
        fakes = self.decoder(codes.flatten(0, 1)).unflatten(0, noise.shape[:2])
        if len(self.shape) == 1:
            return fakes.to(supports.dtype)
        low, span = _compute_pixel_range(supports)
        return low + span * fakes[..., : self.shape[1], : self.shape[2]].sigmoid()


class SpliceGenerator(nn.Module):
    """Decodes each fake from a splice of the feature maps of two supports.

    Such a fake consists of strokes from the task's images, but belongs to none of its classes.
    """

    def __init__(self, shape: tuple[int, ...], noise_size: int, width: int) -> None:
        super().__init__()
        require(
            len(shape) == 3,
            f"generator=splice needs images [C, H, W], got inputs of shape {shape}. "
            "Use generator=task.",
        )
        self.noise_size = _SPLICE_NOISE_SIZE + noise_size
        patch_values = shape[0] * _PATCH_SIZE**2
        self.encoder = nn.Sequential(
            nn.PixelUnshuffle(_PATCH_SIZE), nn.Conv2d(patch_values, width, 1)
        )
        self.style = nn.Linear(noise_size, width, bias=False)
        nn.init.normal_(self.style.weight, std=0.1 / math.sqrt(noise_size))
        self.decoder = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, patch_values, 1),
            nn.PixelShuffle(_PATCH_SIZE),
        )
        initialise_he_normal(self)
        self.to(memory_format=torch.channels_last)

    def forward(self, supports: Tensor, noise: Tensor) -> Tensor:
        """Generate fakes [E, n, C, H, W] from `supports` [E, S, C, H, W] and `noise`."""
        return self.generate_with_loss(supports, noise)[0]

    def generate_with_loss(self, supports: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fakes and their mean reconstruction loss against the same splice of the
        pixels.

        The loss is binary cross-entropy, because the gradient of the squared error vanishes once
        the decoder outputs blank images.
        """
        (height, width) = supports.shape[3:]
        (low, span) = _compute_pixel_range(supports)
        supports = (supports - low) / span.clamp_min(1e-12)
        images = F.pad(supports.flatten(0, 1), (0, -width % _PATCH_SIZE, 0, -height % _PATCH_SIZE))
        maps = self.encoder(images).unflatten(0, supports.shape[:2])
        codes = (
            _splice_maps(maps, supports, noise)
            + self.style(noise[..., _SPLICE_NOISE_SIZE:])[..., None, None]
        )
        logits = self.decoder(codes.flatten(0, 1)).unflatten(0, noise.shape[:2])
        logits = promote_to_float32(logits[..., :height, :width])
        targets = _splice_maps(supports, supports, noise)
        errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return low + span * logits.sigmoid(), errors.sum((2, 3, 4)).mean()


def _splice_maps(maps: Tensor, supports: Tensor, noise: Tensor) -> Tensor:
    """Splice pairs of support `maps` [E, S, C, h, w] along straight cuts: [E, n, C, h, w]."""
    support_count = supports.shape[1]
    device = noise.device
    start, gap, angle_fraction = torch.special.ndtr(noise[..., :_SPLICE_NOISE_SIZE]).unbind(2)
    # Select the primary support round-robin, so that the fakes penalise all classes equally.
    first = (start[:, :1] * support_count).long() + torch.arange(noise.shape[1], device=device)
    second = first + 1 + (gap * (support_count - 1)).long()
    # Sort by mean pixel value, for invariance to the order of the supports.
    order = supports.flatten(2).mean(2).argsort(1)
    primary, secondary = (
        take_rows(maps, order.gather(1, rows % support_count)) for rows in (first, second)
    )
    y, x = ((2 * torch.arange(side, device=device) + 1) / side - 1 for side in maps.shape[3:])
    angle = 2 * math.pi * angle_fraction[..., None, None, None]
    blend_weights = (
        (x * angle.cos() + y[:, None] * angle.sin() - _CUT_OFFSET) / _BLEND_WIDTH
    ).sigmoid()
    return primary.lerp(secondary, blend_weights.to(maps.dtype))


def _compute_pixel_range(supports: Tensor) -> tuple[Tensor, Tensor]:
    """Return the minimum and range of each task's pixels, to scale fakes to any normalisation."""
    low, high = (bound.view(-1, 1, 1, 1, 1) for bound in supports.flatten(1).aminmax(dim=1))
    return low, high - low


def _build_image_decoder(input_size: int, width: int, shape: tuple[int, ...]) -> nn.Sequential:
    """Build a DCGAN decoder that upsamples a small grid by factors of 2 to at least `shape`."""
    doublings = max(1, math.ceil(math.log2(max(shape[1:]) / 8)))
    grid = [math.ceil(side / 2**doublings) for side in shape[1:]]
    layers: list[nn.Module] = [
        nn.Linear(input_size, width * math.prod(grid), bias=False),
        nn.Unflatten(1, (width, *grid)),
    ]
    for remaining in reversed(range(doublings)):
        out_channels = max(width // 2, 1) if remaining else shape[0]
        upsample = nn.ConvTranspose2d(
            width, out_channels, 4, stride=2, padding=1, bias=not remaining
        )
        layers += [nn.BatchNorm2d(width), nn.ReLU(), upsample]
        width = out_channels
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)
