"""The IRMA code: parsing, hierarchy, schemes and the official error."""

from irmanet.irma.code import AXES, Axis, InvalidCodeError, Terms, parse_code, parse_prediction, parse_truth
from irmanet.irma.error import axis_error, irma_error
from irmanet.irma.schemes import CODE_COLUMN, LABEL_SEPARATOR, LabelSet, Scheme

__all__ = [
    "AXES",
    "CODE_COLUMN",
    "LABEL_SEPARATOR",
    "Axis",
    "InvalidCodeError",
    "LabelSet",
    "Scheme",
    "Terms",
    "axis_error",
    "irma_error",
    "parse_code",
    "parse_prediction",
    "parse_truth",
]
