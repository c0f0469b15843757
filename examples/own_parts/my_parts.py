"""A backbone, a loss and two callbacks. None of them knows irmanet.

Train with them from this folder:

    irmanet train --config-dir conf experiment=mine
"""

from itertools import pairwise

import torch
from pytorch_lightning import Callback
from torch import nn
from torch.nn import functional as F


class SmallConvNet(nn.Module):
    """From images (B, 3, H, W) to a feature map (B, widths[-1], h, w)."""

    def __init__(self, widths):
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise([3, *widths]):
            self.layers.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()])

    def forward(self, images):
        return self.layers(images)


class PolyLoss(nn.Module):
    """Cross-entropy, plus epsilon times the probability that the wrong classes get."""

    def __init__(self, epsilon):
        super().__init__()
        self.epsilon = epsilon

    def forward(self, logits, classes):
        cross_entropy = F.cross_entropy(logits, classes, reduction="none")
        return cross_entropy + self.epsilon * (1 - (-cross_entropy).exp())


class CountImages(Callback):
    """Says how many images a stage has seen. The count is in the checkpoint, so it survives a kill."""

    def __init__(self):
        self.images = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.images += len(batch[0])

    def on_train_end(self, trainer, module):
        print(f"{module.stage} saw {self.images} images")

    def state_dict(self):
        return {"images": self.images}

    def load_state_dict(self, state):
        self.images = state["images"]


class GradientNorm(Callback):
    """Logs each epoch's mean norm of the gradients."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
        self.log("gradient_norm", torch.nn.utils.get_total_norm(gradients), on_step=False, on_epoch=True)
