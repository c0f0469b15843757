"""A saved model: a description in JSON and weights in safetensors, so that opening it runs no code.

Loading builds only the parts that are listed here, and a user's backbone only if its package is trusted.
"""

import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from irmanet.core.files import read_json, replacing, write_json
from irmanet.core.plugins.instantiate import importing_from, packages_named
from irmanet.core.plugins.sources import source_digests
from irmanet.core.tensor_files import Tensors, read_tensors, write_tensors
from irmanet.errors import IrmanetError
from irmanet.models.backbone import Backbone
from irmanet.models.discriminant.earlier import Views, WholeAndField
from irmanet.models.discriminant.embedding import WhitenedFeatures
from irmanet.models.discriminant.prototypes import LabelSetHead
from irmanet.models.forest import Forest, Projection
from irmanet.models.heads import EncodedHead, LinearHead, Standardise
from irmanet.models.inputs.features import FeatureVectors, GivenVectors
from irmanet.models.inputs.field import SquareFields, ViewsAndField
from irmanet.models.inputs.keypoints import BagOfKeypoints
from irmanet.models.inputs.prepare import SquareImages
from irmanet.models.novelty import Neighbours, Novelty
from irmanet.ops import true_float32

# The keys are part of the stored format.
_KINDS: dict[str, type[nn.Module]] = {
    "square_images": SquareImages,
    "square_fields": SquareFields,
    "views_and_field": ViewsAndField,
    "feature_vectors": FeatureVectors,
    "given_vectors": GivenVectors,
    "bag_of_keypoints": BagOfKeypoints,
    "trunk": Backbone,
    "views": Views,
    "whole_and_field": WholeAndField,
    "whitened_features": WhitenedFeatures,
    "standardise": Standardise,
    "projection": Projection,
    "linear_head": LinearHead,
    "encoded_head": EncodedHead,
    "label_set_head": LabelSetHead,
    "forest": Forest,
    "novelty": Novelty,
    "neighbours": Neighbours,
}
_NAMES = {part: kind for kind, part in _KINDS.items()}

_INITIALISERS: set[object] = {nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_}
_INITIALISERS |= {Tensor.normal_, Tensor.uniform_, Tensor.erfinv_}  # What the other initialisers call.

TRUST_VARIABLE = "IRMANET_TRUST"
_VALUES = 16
_TOLERANCE = 1e-3  # Of the largest value. Devices differ by far less.
_UNSAVED = ". See that all its tensors are parameters or buffers, and that its libraries are the same."

FORMAT = 4
_DESCRIPTION = "annotator.json"
_WEIGHTS = "weights.safetensors"


def model_folder(run: Path) -> Path:
    """Return the model's folder, given that folder or the run's folder."""
    for folder in (run / "model", run):
        if (folder / _DESCRIPTION).is_file():
            return folder
    raise IrmanetError(
        f"{run} holds no trained model. Name a finished run's folder (in a sweep, one job's) or its model/."
    )


def weights_file(run: Path) -> Path:
    return model_folder(run) / _WEIGHTS


def read_description(folder: Path) -> dict[str, Any]:
    return read_json(folder / _DESCRIPTION, FORMAT)


def stored_constants(description: dict[str, Any]) -> dict[str, Any] | None:
    """The model's tuning constants, or None if its format stored none."""
    return dict(description["constants"]) if description["format"] >= 3 else None


def read_weights(folder: Path) -> Tensors:
    return read_tensors(folder / _WEIGHTS)[0]


def require_replaceable(folder: Path) -> Path:
    """Return the folder's full path, unless saving a model there would delete anything but a saved model."""
    full = folder.expanduser().resolve()
    names = {path.name for path in full.iterdir()} if full.is_dir() else set()
    if full.is_file() or full == Path.cwd() or names not in (set(), {_DESCRIPTION, _WEIGHTS}):
        raise IrmanetError(f"{folder} is in use, and saving a model would replace it. Name a new folder.")
    return full


def write_folder(folder: Path, description: dict[str, Any], weights: Tensors) -> None:
    with replacing(folder) as partial:
        write_json(partial / _DESCRIPTION, {"format": FORMAT, **description})
        write_tensors(partial / _WEIGHTS, weights)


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


class _WithoutRandomWeights(TorchFunctionMode):
    """Skips the random initialisation of parameters, which takes longer than reading the stored weights.

    The meta device would skip it too, but also the buffers that a network computes and does not store.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        return tensor if isinstance(tensor, nn.Parameter) and func in _INITIALISERS else func(*args, **kwargs)


@contextmanager
def building(folder: Path, description: dict[str, Any], trust: Collection[str]) -> Iterator[None]:
    """The context to build a stored model in. It refuses untrusted packages before any is imported."""
    named = packages_named(description)
    if untrusted := sorted(named - ({trust} if isinstance(trust, str) else set(trust))):
        raise IrmanetError(
            f"The model in {folder} would run code of {', '.join(untrusted)}. If you trust that, add "
            f"{' '.join(f'--trust {name}' for name in untrusted)}; in Python, trust={sorted(named)}; "
            f"and for MLflow's server, set {TRUST_VARIABLE}={','.join(sorted(named))}."
        )
    # A user's network is tried out as it is built, so it needs real weights.
    with importing_from([Path.cwd()]) if named else _WithoutRandomWeights():
        yield


def samples_of(model: nn.Module) -> list[list[float]]:
    """Return a few output values of each of the user's backbones for a fixed random image."""
    return [_sample(backbone).tolist() for backbone in custom_backbones(model)]


def require_same_outputs(folder: Path, model: nn.Module, samples: list[list[float]]) -> None:
    """Raise if a user's backbone no longer reproduces ``samples``. Edits that keep its outputs are fine."""
    for backbone, stored in zip(custom_backbones(model), samples, strict=True):
        sample = _sample(backbone)
        # A backbone that draws random numbers even in evaluation cannot be compared.
        if _agree(sample, torch.tensor(stored)) or not _agree(sample, _sample(backbone)):
            continue
        architecture: Any = backbone.architecture
        then, now = architecture["sources"], source_digests(architecture["module"])
        edited = ", ".join(name for name in then | now if then.get(name) != now.get(name))
        raise IrmanetError(
            f"The backbone of the model in {folder} no longer computes what it did in training"
            + (f", and {edited} has been edited. Restore the code, or train again." if edited else _UNSAVED)
        )


def _agree(values: Tensor, expected: Tensor) -> bool:
    return bool((values - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def custom_backbones(model: nn.Module) -> list[Backbone]:
    return [part for part in model.modules() if isinstance(part, Backbone) and part.is_custom]


@torch.no_grad()
@true_float32()
def _sample(backbone: Backbone) -> Tensor:
    random = torch.Generator().manual_seed(0)
    picture = torch.rand(1, 3, backbone.size, backbone.size, generator=random)
    embedding = backbone.eval()(picture.to(backbone.mean.device)).cpu()
    return (embedding @ torch.randn(backbone.width, _VALUES, generator=random))[0]
