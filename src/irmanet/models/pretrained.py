"""timm's networks and their pretrained weights, and the file of weights that ``model.init`` names.

All that depends on timm's ``pretrained_cfg``, or on the layers of its Inceptions, is here. The Hugging Face
cache is read directly, since timm by itself asks the hub every time. timm takes longer to load than torch, so
it is imported only where it is used.
"""

import json
import pickle
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import huggingface_hub as hub
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from irmanet.core.files import require_readable
from irmanet.core.tensor_files import Tensors
from irmanet.errors import IrmanetError, first_few, first_line
from irmanet.models.timm_arguments import steers_factory

HUB, LOCAL_DIR = "hf-hub:", "local-dir:"
_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")

# The keys under which training scripts keep the weights, beside an optimiser's state and the like.
_WRAPPERS = ("state_dict", "model_state_dict", "model")
_DAMAGED = (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError)


class TimmSpec(NamedTuple):
    """The timm network that a ``model.name`` stands for.

    Attributes:
        options: The arguments that a folder's or a repository's config gives the architecture, and
            the user's.
        size: The side of the images that it was pretrained on.
    """

    architecture: str
    options: dict[str, Any]
    size: int

    def with_options(self, options: Mapping[str, Any]) -> "TimmSpec":
        """Add a user's arguments. As in timm, None leaves an argument at its default."""
        given = {name: value for name, value in options.items() if value is not None}
        return self._replace(options=self.options | given)


class TimmNetwork(NamedTuple):
    """A network that timm has built, with what its config says about it.

    Attributes:
        family: The first word of the architecture's name.
        mean: With ``std``, the normalisation of each colour that the pretrained weights expect.
    """

    module: Any
    family: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    takes_any_size: bool


def look_up(name: str) -> TimmSpec:
    """Look up a ``model.name``: a name in timm's list, a folder, or a repository of the hub."""
    import timm

    try:
        if folder := local_folder(_cached_folder(name)):
            config = json.loads((folder / "config.json").read_bytes())
        elif name.startswith(HUB):
            file = hub.hf_hub_download(filename="config.json", **_repository(name))
            config = json.loads(Path(file).read_bytes())
        else:
            listed = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
            config = {
                "architecture": name.partition(".")[0],
                "pretrained_cfg": vars(listed) if listed else {},
            }
        architecture, options = config["architecture"], dict(config.get("model_args") or {})
        size = config.get("pretrained_cfg", config).get("input_size", [224])[-1]
    except KeyError as error:
        raise IrmanetError(f"model.name={name}: its config.json is not in timm's layout.") from error
    except Exception as error:  # The hub's client raises many kinds, depending on how it failed.
        raise IrmanetError(f"model.name={name}: {first_line(error)}") from error
    if architecture not in timm.list_models():
        raise IrmanetError(f"model.name={name}: timm has no such network. `timm.list_models()` lists them.")
    return TimmSpec(architecture, options, size)


def create_network(spec: TimmSpec, weights: str | None, pretrained: bool, any_size: bool) -> TimmNetwork:
    """Build a network without a classifier, for colour images of ``spec.size``.

    Args:
        weights: timm's name for the weights. Their config is used even if they are not loaded.
        pretrained: Whether to load the weights.
        any_size: Whether a plain ViT interpolates its position embeddings, so that it takes other sizes too.
    """
    import timm

    architecture, options, size = spec
    # The arguments may come from a saved model, whose loading must fetch nothing.
    if architecture not in timm.list_models():
        raise IrmanetError(f"timm has no network {architecture!r}.")
    if refused := list(filter(steers_factory, options)):
        raise IrmanetError(f"{architecture} cannot have the arguments {', '.join(refused)}.")
    name = weights or architecture
    arguments: dict[str, Any] = options | {"num_classes": 0}
    if interpolates := any_size and architecture in timm.list_models(module="vision_transformer"):
        arguments |= {"dynamic_img_size": True, "dynamic_img_pad": True}
    if "in_chans" in options:  # timm adapts the first layer's weights.
        arguments["in_chans"] = 3
    try:
        listed = timm.get_pretrained_cfg(architecture if ":" in name else name)
        # Transformers learn a vector for each position, so they must know the size when they are built.
        arguments |= {"img_size": size} if listed and listed.fixed_input_size else {}
        cached = _cached_weights(listed) if pretrained and ":" not in name else {}
        network: Any = timm.create_model(
            _cached_folder(name), pretrained, pretrained_cfg_overlay=cached, **arguments
        )
    except Exception as error:  # The hub's client raises many kinds, depending on how it failed.
        if not pretrained:
            raise
        raise IrmanetError(
            f"The pretrained weights of {weights} could not be loaded: {first_line(error).rstrip('.')}. Run "
            "once where huggingface.co can be reached, or start from random weights with "
            "model.pretrained=false."
        ) from error
    config = network.pretrained_cfg
    config.pop("state_dict", None)  # Or a second copy of the weights would stay in memory.
    network.to(memory_format=torch.channels_last)
    family, any_size = config["architecture"].partition("_")[0], not config.get("fixed_input_size")
    return TimmNetwork(network, family, config["mean"], config["std"], interpolates or any_size)


class AuxiliaryHead(nn.Module):
    """TF-Slim's auxiliary classifier, from random weights. timm has it in only one of the two networks."""

    # Where TF-Slim attaches it: the last 17x17 feature map, and that map's channels.
    TAPS: ClassVar = {
        "inception_v3": ("network.Mixed_6e", 768),
        "inception_resnet_v2": ("network.repeat_1", 1088),
    }
    LEAST_SIZE = 299

    def __init__(self, architecture: str, classes: int, weight: float) -> None:
        from timm.models.inception_v3 import InceptionAux

        super().__init__()
        self.weight = weight
        self.tapped, channels = self.TAPS[architecture]
        self.layers = InceptionAux(channels, classes)


def local_folder(name: str) -> Path | None:
    return Path(name.removeprefix(LOCAL_DIR)) if name.startswith(LOCAL_DIR) else None


def _repository(name: str) -> dict[str, Any]:
    repository, _, revision = name.removeprefix(HUB).partition("@")
    return {"repo_id": repository, "revision": revision or None}


def _cached_file(repository: str, filename: str) -> Path | None:
    file = hub.try_to_load_from_cache(filename=filename, **_repository(repository))
    return Path(file) if isinstance(file, str) else None


def _cached_folder(name: str) -> str:
    """Replace a cached repository's name by its folder in the cache. Other names stay as they are."""
    config = _cached_file(name, "config.json") if name.startswith(HUB) else None
    if config and any(config.with_name(file).exists() for file in _HUB_WEIGHTS):
        return f"{LOCAL_DIR}{config.parent}"
    return name


def _cached_weights(config: Any) -> dict[str, Any]:
    """Return timm's ``pretrained_cfg_overlay`` for cached weights, or an empty dict if there are none."""
    if config is None or not config.hf_hub_id:
        return {}
    names = [config.hf_hub_filename or "pytorch_model.bin"]
    if (stem := names[0].removesuffix(".bin")) != names[0]:  # timm prefers safetensors to a pickled file.
        names = [f"{stem.replace('pytorch_model', 'model')}.safetensors", f"{stem}.safetensors", *names]
    if not (file := next(filter(None, (_cached_file(config.hf_hub_id, name) for name in names)), None)):
        return {}
    require_readable(file)
    if config.custom_load == "hf":  # A format that only the network itself reads.
        return {"file": str(file)}
    # Given as a file, timm would rename and unwrap tensors in ways that it does not for the hub's.
    return {"state_dict": _load(file)}


def _load(file: Path) -> Any:
    return load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)


def read_state_dict(file: Path) -> Tensors:
    """Read the tensors of a safetensors or torch file, without running any code from it."""
    require_readable(file)
    try:
        stored = _load(file)
    except _DAMAGED as error:
        raise IrmanetError(
            f"model.init: {file} is damaged, or holds more than weights, and so could run code. Name a "
            ".safetensors file, or one that was written by torch.save(network.state_dict(), FILE)."
        ) from error
    if not isinstance(stored, Mapping):
        return {}
    weights: Any = next((stored[key] for key in _WRAPPERS if isinstance(stored.get(key), Mapping)), stored)
    return {str(name): value for name, value in weights.items() if isinstance(value, Tensor)}


def transfer(stored: Tensors, network: nn.Module, source: Path) -> str:
    """Load all of the network's weights, and return the prefix that their stored names have.

    A stored classifier is left out. Any other mismatch is refused, since it means another network.
    """
    wanted = network.state_dict()
    prefix = _prefix(stored, wanted, source)
    found = {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}
    problems = {
        "lacks": [name for name in wanted if name not in found and not name.endswith("num_batches_tracked")],
        "has other shapes for": [
            name for name in wanted if found.get(name, wanted[name]).shape != wanted[name].shape
        ],
        "also has": [name for name in found if name not in wanted and not _was_removed(name, network)],
    }
    for problem, names in problems.items():
        if names:
            raise _misfit(source, f"it {problem} {first_few(names, limit=3)}")
    network.load_state_dict({name: found.get(name, value) for name, value in wanted.items()})
    return prefix


def _prefix(stored: Collection[str], wanted: Collection[str], source: Path) -> str:
    """Find the stored names' prefix, such as DDP's ``module.`` or a LightningModule's attribute."""
    starts = (
        (name, start) for name in stored for start in range(len(name)) if not start or name[start - 1] == "."
    )
    matches = Counter(name[:start] for name, start in starts if name[start:] in wanted)
    if not matches:
        raise _misfit(source, "it has none of its weights")
    best = sorted(prefix for prefix, count in matches.items() if count == max(matches.values()))
    if len(best) > 1 and matches[best[0]] == len(wanted):
        raise IrmanetError(
            f"model.init: {source} holds the network more than once ({first_few(best, limit=3)}). "
            "Name a single model."
        )
    return best[0]


def _was_removed(name: str, network: nn.Module) -> bool:
    """Whether a weight belongs to a part that the network lacks or has replaced by ``nn.Identity``."""
    modules, parts = dict(network.named_modules()), name.split(".")
    owners = [modules.get(".".join(parts[:end])) for end in range(1, len(parts))]
    return not owners or owners[0] is None or any(isinstance(owner, nn.Identity) for owner in owners)


def _misfit(source: Path, reason: str) -> IrmanetError:
    return IrmanetError(
        f"model.init: {source} does not fit this backbone: {reason}. Give it the model.name or "
        "model.backbone, and the input.size, that the weights were trained with."
    )
