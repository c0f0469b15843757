"""The trained model: save, load, predict and export."""

from irmanet.models.annotator.annotator import Annotator
from irmanet.models.annotator.saliency import Explanation
from irmanet.models.inference import Outputs, Prediction

__all__ = ["Annotator", "Explanation", "Outputs", "Prediction"]
