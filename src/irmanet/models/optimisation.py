"""Optimisers, and learning rates as functions of the step, which leaves no schedule state to restore."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from timm.optim import RMSpropTF

OptimiserName = Literal["adamw", "rmsprop"]
ScheduleName = Literal["constant", "one_cycle", "exponential"]

_WARM_UP = 0.2
_SLIM_DECAY = 0.94


@dataclass(frozen=True)
class Optimisation:
    """How a stage's weights are moved.

    Attributes:
        steps: The length of the stage.
        decay_every: Steps between two drops of the exponential schedule.
    """

    lr: float
    steps: int
    weight_decay: float = 0.0
    optimiser: OptimiserName = "adamw"
    schedule: ScheduleName = "constant"
    decay_every: int = 1

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 0."""
        if self.schedule == "exponential":
            return self.lr * _SLIM_DECAY ** (step // self.decay_every)
        if self.schedule == "one_cycle":
            rise = math.ceil(_WARM_UP * self.steps)
            fall = max(0, step + 1 - rise) / (self.steps + 1 - rise)
            return self.lr * min(1, (step + 1) / rise) * (1 + math.cos(math.pi * fall)) / 2
        return self.lr

    def build(self, parameters: Iterable[torch.nn.Parameter], fused: bool = True) -> torch.optim.Optimizer:
        """The optimiser of whatever is not frozen. Biases and normalisation do not decay."""
        free = [parameter for parameter in parameters if parameter.requires_grad]
        groups = [
            {"params": [weight for weight in free if weight.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [other for other in free if other.ndim <= 1], "weight_decay": 0.0},
        ]
        if self.optimiser == "rmsprop":
            # Slim adds epsilon inside the root and starts the mean square at one, unlike torch.
            return RMSpropTF(groups, self.lr, alpha=0.9, eps=1.0, momentum=0.9)
        return torch.optim.AdamW(groups, self.lr, fused=fused)
