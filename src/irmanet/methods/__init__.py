"""The training methods. Each is a short sequence of stages that turns a data set into an Annotator."""

from irmanet.methods.autoencoder import Autoencoding
from irmanet.methods.discriminant import Discriminant
from irmanet.methods.finetuning import FineTuning
from irmanet.methods.forest import KeypointForest
from irmanet.methods.method import Method

# Keyed by the `method` value of a file in conf/model.
METHODS: dict[str, type[Method]] = {
    "finetuning": FineTuning,
    "autoencoder": Autoencoding,
    "discriminant": Discriminant,
    "forest": KeypointForest,
}

__all__ = ["METHODS", "Method"]
