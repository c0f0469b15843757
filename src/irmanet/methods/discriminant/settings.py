"""The settings of ``model=discriminant``."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from irmanet.methods.network import Network


class DiscriminantSettings(Network):
    """conf/model/discriminant.yaml explains each setting."""

    method: Literal["discriminant"]
    taps: tuple[NonNegativeInt, ...] | None = Field(min_length=1)
    grid: int = Field(ge=1, le=8)
    mirror: bool
    rank: NonNegativeInt
    shrinkage: PositiveFloat
    hierarchy: NonNegativeFloat
    doubt: PositiveFloat
    field: int | None = Field(ge=32)
    variants: int = Field(ge=0, le=16)
    upright: int | None = Field(ge=32)
