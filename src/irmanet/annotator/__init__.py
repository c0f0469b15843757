"""The trained model: save, load, predict and export."""

from irmanet.annotator.annotator import Annotator
from irmanet.annotator.predictions import Outputs, Prediction

__all__ = ["Annotator", "Outputs", "Prediction"]
