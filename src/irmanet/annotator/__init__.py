"""The trained model: save, load, predict and export."""

from irmanet.annotator.annotator import Annotator, Prediction

__all__ = ["Annotator", "Prediction"]
