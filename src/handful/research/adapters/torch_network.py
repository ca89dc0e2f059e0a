"""A torch module as an encoder network, for pretrained models on a GPU and for trained runs."""

import threading

import numpy as np
import torch
from torch import nn

from handful.data.images.decode import Pixels
from handful.data.images.preprocessing import Preprocessing
from handful.encoders.backends.base import PixelBatch, compute_fingerprint, create_single_view
from handful.encoders.features import Features
from handful.onnx.pooling import ViewWidths
from handful.research.episodes.labelled import scale_pixels


class TorchNetwork:
    """Encodes one batch at a time in float32, while other threads decode the next ones."""

    batch_size = 32
    is_cacheable = True

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        weights_digest: str,
        device: torch.device,
        views: ViewWidths = (),
    ) -> None:
        self.preprocessing = preprocessing
        self.weights_digest = weights_digest
        self.fingerprint = compute_fingerprint(
            weights_digest, f"torch-{device.type}", preprocessing, views
        )
        self._network = network.to(device).eval()
        self._device = device
        self._lock = threading.Lock()
        zero_image = np.zeros((1, *preprocessing.shape), np.uint8)
        self.shape: tuple[int, ...] = self.encode(zero_image).shape[1:]
        self.views: ViewWidths = views or create_single_view(self.shape)

    def encode(self, pixels: PixelBatch) -> Features:
        """Return the features of `pixels`, batching images that have the same number of tiles."""
        heights = np.array([len(image) for image in pixels])
        groups = [np.flatnonzero(heights == height) for height in np.unique(heights)]
        batches = (np.stack([pixels[row] for row in rows.tolist()]) for rows in groups)
        group_features = [self._encode_batch(batch) for batch in batches]
        if len(group_features) == 1:
            return group_features[0]
        return np.concatenate(group_features)[np.argsort(np.concatenate(groups))]

    def _encode_batch(self, pixels: Pixels) -> Features:
        with self._lock, torch.no_grad():
            images = scale_pixels(torch.from_numpy(pixels).to(self._device), self.preprocessing)
            return self._network(images).cpu().numpy()


class PixelNetwork(TorchNetwork):
    """An identity network that returns normalized images, for methods that adapt the backbone."""

    is_cacheable = False

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(nn.Identity(), preprocessing, "pixels", torch.device("cpu"))
