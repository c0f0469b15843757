"""Learning rates as functions of the step, which leaves no state to restore."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class Constant(LRScheduler):
    """The base of the built-in schedules. When a stage resumes with more steps, they stretch to fit."""

    def rate(self, lr: float, step: int) -> float:
        """The learning rate of a step, counted from 0."""
        return lr

    def get_lr(self) -> list[float | Tensor]:
        return [self.rate(float(lr), self.last_epoch) for lr in self.base_lrs]

    def go_to(self, step: int) -> None:
        self.last_epoch = step
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr

    def state_dict(self) -> dict[str, Any]:
        return {}


class Cosine(Constant):
    """Rises in a line for the share ``warm_up`` of the steps, and falls as half a cosine. No step gets 0."""

    def __init__(self, optimizer: Optimizer, total_steps: int, warm_up: float) -> None:
        if not 0 <= warm_up < 1:
            raise ValueError("warm_up is a share of the steps, from 0 to below 1")
        self._steps, self._rise = total_steps, max(1, math.ceil(warm_up * total_steps))
        super().__init__(optimizer)

    def rate(self, lr: float, step: int) -> float:
        fall = max(0, step + 1 - self._rise) / (self._steps + 1 - self._rise)
        return lr * min(1, (step + 1) / self._rise) * (1 + math.cos(math.pi * fall)) / 2


class Exponential(Constant):
    """Drops by ``factor`` every ``decay_every`` steps."""

    def __init__(self, optimizer: Optimizer, decay_every: int, factor: float) -> None:
        self._every, self._factor = decay_every, factor
        super().__init__(optimizer)

    def rate(self, lr: float, step: int) -> float:
        return lr * self._factor ** (step // self._every)
