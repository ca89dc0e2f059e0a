"""Any timm model as a trainable backbone, so that a pretrained network can be meta-trained."""

import math
from typing import Any

import timm
import torch
from torch import Tensor, nn

from handful.data.images.preprocessing import Preprocessing
from handful.encoders.checkpoints import wrap_weight_errors
from handful.research.episodes.modes import promote_to_float32
from handful.research.networks.timm_models import (
    create_pretrained_timm_model,
    find_published_weights,
)
from handful.utils.errors import SettingError, create_unknown_name_error, require


class TimmBackbone(nn.Module):
    """A timm model that converts inputs from `preprocessing` to its pretraining normalisation.

    Inputs may be greyscale or RGB. `restoring=True` means that saved weights will be loaded next,
    so pretrained weights are not downloaded.

    Args:
        model: The timm model name, with or without a pretrained tag.
        pretrained: Initialise from the published weights.
        maps: Return the last feature map instead of the pooled features.

    Example:
        >>> grey = Preprocessing(28, mean=(0.5,), std=(0.5,))
        >>> TimmBackbone(grey, model="resnet18", pretrained=False)(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 512])
    """

    gain: Tensor
    offset: Tensor

    def __init__(
        self,
        preprocessing: Preprocessing,
        restoring: bool = False,
        *,
        model: str = "resnet18.a1_in1k",
        pretrained: bool = True,
        maps: bool = False,
    ) -> None:
        super().__init__()
        config = _get_pretrained_config(model)
        self.name = model
        self.maps = maps
        arguments: dict[str, Any] = {}
        if config.fixed_input_size:
            arguments["img_size"] = preprocessing.size
        # Build without weights first, so that an invalid size is not reported as a weights error.
        try:
            self.network: Any = timm.create_model(model, num_classes=0, **arguments)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise SettingError(
                f"{model} cannot be built for data.size = {preprocessing.size}: {error}"
            ) from error
        if pretrained and not restoring:
            weights = find_published_weights(model)
            with wrap_weight_errors(weights, model):
                self.network = create_pretrained_timm_model(
                    model, {"file": str(weights)}, arguments
                ).train()
        input_mean, input_std, mean, std = (
            torch.tensor(values, dtype=torch.float32)[:, None, None]
            for values in (preprocessing.mean, preprocessing.std, config.mean, config.std)
        )
        # Buffers, because the saved weights are valid only with this normalisation.
        self.register_buffer("gain", input_std / std)
        self.register_buffer("offset", (input_mean - mean) / std)

    def forward(self, images: Tensor) -> Tensor:
        images = images * self.gain + self.offset  # Broadcasts greyscale to three channels.
        if not self.maps:
            return promote_to_float32(self.network(images))
        return promote_to_float32(self._convert_to_maps(self.network.forward_features(images)))

    def _convert_to_maps(self, features: Any) -> Tensor:
        """Convert the output of `forward_features` to feature maps [n, C, H, W]."""
        if isinstance(features, Tensor) and features.ndim == 4:
            channels_last = getattr(self.network, "output_fmt", "NCHW") == "NHWC"
            return features.movedim(3, 1) if channels_last else features
        message = f"{self.name} returns no feature maps. Choose another model, or set maps=false."
        require(isinstance(features, Tensor) and features.ndim == 3, message)
        tokens = features[:, getattr(self.network, "num_prefix_tokens", 0) :]
        side = math.isqrt(tokens.shape[1])
        require(side**2 == tokens.shape[1], message)
        return tokens.mT.unflatten(2, (side, side))


def _get_pretrained_config(name: str) -> Any:
    """Return the pretrained configuration of a built-in timm model.

    Other names, such as `hf-hub:...`, are rejected: timm would load them from an external source.
    """
    known_names = {
        *timm.list_models(),
        *timm.list_models(include_tags=True),
        *timm.list_pretrained(),
    }
    if name not in known_names:
        raise create_unknown_name_error("timm model", name, known_names)
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
