"""The trained model: save, load, predict and export."""

from irmanet.models.annotator.annotator import Annotator
from irmanet.models.annotator.predictions import Outputs, Prediction
from irmanet.models.annotator.saliency import Explanation

__all__ = ["Annotator", "Explanation", "Outputs", "Prediction"]
