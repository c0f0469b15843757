"""The registry of modules that a saved model may name. Loading builds these and nothing else."""

import inspect
from typing import Any

from torch import nn

from irmanet.errors import IrmanetError
from irmanet.models.backbone import Backbone
from irmanet.models.discriminant.embedding import Views, WholeAndField
from irmanet.models.discriminant.prototypes import LabelSetHead
from irmanet.models.forest import Forest, Projection
from irmanet.models.heads import EncodedHead, LinearHead, Standardise
from irmanet.models.inputs.features import FeatureVectors, GivenVectors
from irmanet.models.inputs.field import ViewsAndField
from irmanet.models.inputs.keypoints import BagOfKeypoints
from irmanet.models.inputs.prepare import SquareImages
from irmanet.models.novelty import Novelty

# The keys are part of the stored format.
_KINDS: dict[str, type[nn.Module]] = {
    "square_images": SquareImages,
    "views_and_field": ViewsAndField,
    "feature_vectors": FeatureVectors,
    "given_vectors": GivenVectors,
    "bag_of_keypoints": BagOfKeypoints,
    "trunk": Backbone,
    "views": Views,
    "whole_and_field": WholeAndField,
    "standardise": Standardise,
    "projection": Projection,
    "linear_head": LinearHead,
    "encoded_head": EncodedHead,
    "label_set_head": LabelSetHead,
    "forest": Forest,
    "novelty": Novelty,
}
_NAMES = {part: kind for kind, part in _KINDS.items()}


def is_part(module: nn.Module) -> bool:
    return type(module) in _NAMES


def describe_part(part: nn.Module) -> dict[str, Any]:
    return {"kind": _NAMES[type(part)], "arguments": part.arguments}


def build_part(kind: str, arguments: dict[str, Any]) -> Any:
    if kind not in _KINDS:
        raise IrmanetError(f"The model has a part of the unknown kind {kind!r}. Upgrade irmanet.")
    part = _KINDS[kind]
    # Keyword-only parameters, such as where to fetch weights, are for training and never come from a file.
    parameters = inspect.signature(part).parameters
    if any(parameters[name].kind is inspect.Parameter.KEYWORD_ONLY for name in arguments):
        raise ValueError(f"a stored {kind} cannot have the arguments {sorted(arguments)}")
    return part(**arguments)
