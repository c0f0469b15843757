"""The settings of fine-tuning: the network, and the recipe that trains it."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from irmanet.core.plugins.registry import Choice
from irmanet.core.settings import Fraction, Settings
from irmanet.methods.network import Network


def _with_one_message(value: object, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        raise ValueError("should be a number above 0, or auto") from error


LearningRate = Annotated[PositiveFloat | Literal["auto"], WrapValidator(_with_one_message)]


class NetworkSettings(Network):
    method: Literal["finetuning"]
    module: dict[str, Any] | None


class HeadPhase(Settings):
    """The first phase, which trains only the head, for ``epochs`` or ``steps``, whichever is longer."""

    lr_key: ClassVar[str] = "recipe.head.lr"
    cached: bool
    epochs: NonNegativeInt
    steps: NonNegativeInt
    lr: PositiveFloat
    schedule: Choice
    lr_scale: PositiveFloat


class Recipe(Settings):
    """How the network is trained; conf/recipe explains each setting."""

    lr_key: ClassVar[str] = "recipe.lr"
    name: str
    head: HeadPhase
    head_only: bool
    loss: Choice
    optimiser: Choice
    lr: LearningRate
    schedule: Choice
    layer_decay: float = Field(gt=0, le=1)
    freeze: NonNegativeInt
    lora_rank: NonNegativeInt
    ema: Fraction
    weight_decay: NonNegativeFloat
    batch_size: int = Field(ge=2)
    label_smoothing: Fraction
    mixup: NonNegativeFloat
    cutmix: NonNegativeFloat
    balance: float = Field(ge=0, le=1)
    hierarchy: NonNegativeFloat
    mirror: bool | Literal["auto"]
    auxiliary_loss: NonNegativeFloat
    grid: int = Field(ge=1, le=8)
    batch_norm: bool
    dropout: Fraction
    centre: float = Field(gt=0, le=1)
