"""The trained model: save, load, predict and export."""

from irmanet.annotator.annotator import Annotator
from irmanet.annotator.predictions import Outputs, Prediction
from irmanet.annotator.saliency import Explanation

__all__ = ["Annotator", "Explanation", "Outputs", "Prediction"]
