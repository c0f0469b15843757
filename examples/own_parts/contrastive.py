"""A Classifier with a supervised contrastive term (Khosla et al., 2020). Sweep it from this folder:

irmanet train -m experiment=quick model.module._target_=contrastive.SupCon model.module.weight=0.1,1
"""

import torch
from torch import nn
from torch.nn import functional as F

from irmanet.training import Classifier


class SupCon(Classifier):
    """Pulls the projected embeddings of one class together, and pushes those of other classes apart."""

    def __init__(self, *args, weight=0.5, temperature=0.1, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight, self.temperature = weight, temperature
        self.projection = nn.Linear(self.embedding_width, 128)

    def shared_step(self, inputs, targets):
        step = super().shared_step(inputs, targets)
        points = F.normalize(self.projection(step["embeddings"]).float())
        itself = torch.eye(len(points), dtype=torch.bool, device=points.device)
        logs = (points @ points.T / self.temperature).masked_fill(itself, -1e4).log_softmax(1)
        alike = (targets[:, None] == targets) & ~itself
        losses = -(logs * alike).sum(1) / alike.sum(1).clamp(min=1)
        contrastive = losses.sum() / alike.any(1).sum().clamp(min=1)
        return step | {"loss": step["loss"] + self.weight * contrastive, "contrastive": contrastive}
