"""A stage's optimiser and schedule. Built-in schedules are functions of the step, and have no state."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from timm.optim import RMSpropTF
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from irmanet.core.plugins.instantiate import TARGET
from irmanet.core.plugins.registry import Choice, Registry, arguments_of, name_of, option, require_plain_state

Keep = Literal["last", "best"]

OPTIMISER = Registry(
    "recipe.optimiser",
    Optimizer,
    {
        "adamw": option(AdamW),
        # Slim adds epsilon inside the root and starts the mean square at one, unlike torch.
        "rmsprop": option(RMSpropTF, alpha=0.9, eps=1.0, momentum=0.9),
        "sgd": option(SGD, momentum=0.9),
    },
)


class Constant(LRScheduler):
    """A constant rate, and the base of the built-in schedules, which stretch when a run is extended."""

    def rate(self, lr: float, step: int) -> float:
        """The learning rate of a step, counted from 0."""
        return lr

    def get_lr(self) -> list[float | Tensor]:
        # A group that was added later, as by Lightning's BackboneFinetuning, keeps the rate that it is given.
        added = [group["lr"] for group in self.optimizer.param_groups[len(self.base_lrs) :]]
        return [*(self.rate(float(lr), self.last_epoch) for lr in self.base_lrs), *added]

    def go_to(self, step: int) -> None:
        self.last_epoch = step
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr

    def state_dict(self) -> dict[str, Any]:
        return {}


class Cosine(Constant):
    """Linear warm-up for the fraction ``warm_up`` of the steps, then cosine decay. No step's rate is 0."""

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


SCHEDULE = Registry(
    "recipe.schedule",
    LRScheduler,
    {
        "constant": option(Constant),
        "one_cycle": option(Cosine, warm_up=0.2),
        "cosine": option(Cosine, warm_up=0.05),
        "exponential": option(Exponential, factor=0.94),
    },
)


class Special(NamedTuple):
    """The parameters that the optimiser treats unlike the others.

    Attributes:
        lr_scales: Their rates, as multiples of the learning rate.
        undecayed: Those that get no weight decay, beside biases and normalisation.
    """

    lr_scales: Mapping[nn.Parameter, float]
    undecayed: Set[nn.Parameter]


ORDINARY = Special({}, frozenset())


def _restore_ratios(optimiser: Optimizer, *_: object) -> None:
    """Set each group's rate from the first's. A schedule may give all one rate, as ``OneCycleLR`` does."""
    first, *others = optimiser.param_groups
    for group in others:
        if "lr_scale" in group:
            group["lr"] = first["lr"] * group["lr_scale"]


@dataclass(frozen=True)
class Optimisation:
    """The settings of a stage's optimiser, learning-rate schedule and early stopping.

    Attributes:
        steps: The length of the stage.
        decay_every: Steps between two drops of the exponential schedule.
        lr_key: The config key that sets ``lr``, for messages.
        patience: Stop after this many validations without a better ``trainer.monitor``.
        keep: Which weights to end on: the last step's, or those with the best ``trainer.monitor``.
        ema: The decay of the moving average of the weights. 0 keeps no average.
    """

    lr: float
    steps: int
    weight_decay: float = 0.0
    optimiser: Choice = "adamw"
    schedule: Choice = "constant"
    decay_every: int = 1
    lr_key: str = "lr"
    patience: int | None = None
    keep: Keep = "last"
    ema: float = 0.0

    def build(
        self, parameters: Iterable[nn.Parameter], fused: bool = True, special: Special = ORDINARY
    ) -> Optimizer:
        """Build the optimiser of the unfrozen parameters. Biases and normalisation get no weight decay.

        The first group has the rate ``lr``. A group with an ``lr_scale`` keeps that ratio to the first.
        """
        arguments = arguments_of(self.optimiser)
        decay = arguments.get("weight_decay", self.weight_decay)
        members: dict[tuple[float, bool], list[nn.Parameter]] = {(1.0, True): [], (1.0, False): []}
        for weight in filter(lambda weight: weight.requires_grad, parameters):
            decays = weight.ndim > 1 and weight not in special.undecayed
            members.setdefault((special.lr_scales.get(weight, 1.0), decays), []).append(weight)
        has_scales = len(members) > 2
        if has_scales and not members[1.0, False]:  # As with LoRA. A user's optimiser may expect a weight.
            del members[1.0, False]
        groups = [
            {"params": weights, "weight_decay": decay if decays else 0.0}
            | ({} if scale == 1 else {"lr": self.lr * scale, "lr_scale": scale})
            for (scale, decays), weights in members.items()
        ]
        choice = {**arguments, TARGET: name_of(self.optimiser), "lr": self.lr}
        offered = {"fused": fused} if name_of(choice) == "adamw" else {}
        optimiser = OPTIMISER.build(choice, groups, weight_decay=decay, **offered)
        if has_scales:
            optimiser.register_step_pre_hook(_restore_ratios)
        return optimiser

    def scheduler(self, optimiser: Optimizer, registry: Registry[LRScheduler] = SCHEDULE) -> LRScheduler:
        """Build the scheduler, which must be stepped after each optimiser step."""
        lengths = {"total_steps": self.steps, "T_max": self.steps, "decay_every": self.decay_every}
        return registry.build(self.schedule, optimiser, **lengths)

    def check(self, schedule_key: str, has_scales: bool = False) -> None:
        """Check the optimiser and the schedule by taking one step on a tiny network.

        Args:
            has_scales: Whether some layers have a rate of their own, and so further parameter groups.
        """
        if self.optimiser in list(OPTIMISER.options) and self.schedule in list(SCHEDULE.options):
            return  # Built-in options without arguments work.
        registry = replace(SCHEDULE, key=schedule_key)
        network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        if issubclass(registry.class_of(self.schedule), ReduceLROnPlateau):
            raise registry.error(self.schedule, "needs a metric, but a schedule is stepped without one.")
        scales = dict.fromkeys(network[0].parameters(), 0.5) if has_scales else {}
        optimiser = self.build(network.parameters(), special=Special(scales, frozenset()))
        scheduler = self.scheduler(optimiser, registry)

        def closure() -> torch.Tensor:
            (loss := network(torch.ones(2)).sum()).backward()
            return loss

        with OPTIMISER.trying(self.optimiser, "to take a step"):
            optimiser.step(closure)  # type: ignore[arg-type]
        require_plain_state(OPTIMISER.key, optimiser.state_dict())
        with registry.trying(self.schedule, "to take a step"):
            scheduler.step()
        require_plain_state(registry.key, [scheduler.state_dict(), optimiser.state_dict()])
