"""What a model is asked to predict: the whole code, one axis, a historic class or any column."""

from collections.abc import Mapping
from typing import Literal

from irmanet.irma.code import AXES, WILDCARD, Axis
from irmanet.settings import Settings

CODE_COLUMN = "irma_code"
AXIS_SCHEMES = dict(zip(("technical", "directional", "anatomical", "biological"), AXES, strict=True))


class Scheme(Settings):
    """A way to get an image's class from its row of the label table."""

    name: Literal[
        "technical", "directional", "anatomical", "biological", "irma", "irma2005", "irma2006", "column"
    ]
    column: str = CODE_COLUMN

    @property
    def axis(self) -> Axis | None:
        """The axis whose paths are the classes, if it is a single one."""
        return AXIS_SCHEMES.get(self.name)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes that a class spells out: all, one or none."""
        if self.name == "irma":
            return AXES
        return (self.axis,) if self.axis else ()

    def without_wildcards(self, answer: str) -> str:
        """An answer as a class: what it leaves open is ``0``, which means "not specified further"."""
        return answer.replace(WILDCARD, "0") if self.axes else answer

    def label(self, row: Mapping[str, str]) -> str | None:
        """The class of an image, or None if it has none under this scheme."""
        value = row.get(self.column)
        return value.split("-")[AXES.index(self.axis)] if value and self.axis else value
