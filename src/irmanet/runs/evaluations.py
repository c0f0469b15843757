"""Names that have moved."""
# ruff: noqa

from irmanet.runs.layout import EVALUATION_FILE, Evaluation
