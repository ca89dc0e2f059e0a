"""Standard supervised classification of all training classes, to initialise a backbone."""

import torch.nn.functional as F
from torch import Tensor, nn

from handful.research.episodes.episode import LabelledBatch
from handful.research.episodes.learner import Trainable


class Pretrain(Trainable[LabelledBatch]):
    """Trains `backbone` in place, with a linear classifier that is discarded afterwards."""

    def __init__(self, backbone: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.classifier = nn.Linear(features, classes)

    def loss(self, rows: LabelledBatch, /) -> dict[str, Tensor]:
        logits = self.classifier(self.backbone(rows.x).flatten(1))
        return {"main": F.cross_entropy(logits, rows.y)}
