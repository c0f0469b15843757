"""Exporting a model's backbone as a folder for ``timm.create_model("local-dir:DIR")``.

timm's families differ in what they do after their last feature map. So irmanet assumes nothing about a
family: it runs the network that timm builds on a random batch, and compares the outputs with the model's.
"""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from irmanet.core.files import write_json, write_text
from irmanet.core.outputs import output_folder
from irmanet.core.tensor_files import write_tensors
from irmanet.errors import IrmanetError, first_line
from irmanet.models.annotator.annotator import Annotator
from irmanet.models.backbone import Backbone
from irmanet.models.heads import LinearHead
from irmanet.models.inputs.field import SquareFields
from irmanet.models.inputs.prepare import SquareImages
from irmanet.models.pretrained import LOCAL_DIR
from irmanet.ops import true_float32

# The keys of timm's `pretrained_cfg` that describe the architecture. The others describe timm's weights.
_STRUCTURE = ("first_conv", "classifier", "fixed_input_size", "min_input_size")
_TOLERANCE = 1e-3  # Of the largest value. Folding a batch norm changes the rounding.
_USAGE = """\
Load this folder with timm alone:

    model = timm.create_model("local-dir:DIR", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
"""
_LOGITS = """\
`model(inputs)` gives calibrated logits, in the order of `model.pretrained_cfg["label_names"]`.
Their {activation} is irmanet's probabilities. Decoding to the least error, and flags, are not exported.
"""
_LABELS = "An image has each label whose probability is above its threshold: {values}.\n"
_ON_A_GRID = """\
There is no classifier: irmanet's head reads the last feature map in {grid} cells, and timm's reads its mean.
Most networks export with their classifier if they were trained with recipe.grid=1.
irmanet's embedding is the map of `model.forward_features(inputs)`, averaged in those cells.
"""
_OTHER_HEAD = """\
There is no classifier: irmanet's head reads the mean of the last feature map, and timm's head for this
network does not. irmanet's embedding is the mean of the map of `model.forward_features(inputs)`.
"""
_UNTRAINED = "A transformer's map is its patch tokens. Any layers after the map were not trained.\n"
_FROZEN = """\
There is no classifier. This backbone stayed frozen, so it has the weights that the run started from.
Only --format onnx exports what the model learnt.
"""
_INPUT = """\
`transform` takes an RGB picture of the radiograph, upright and with bone white. It agrees with irmanet up to
resampling, which can tip a close call: irmanet scales in steps, first to at most {side} pixels.
"""
_DEEP = """\
This model was trained on 16 bits, and `transform` keeps only 8. To keep them all, take the images from
`irmanet.Annotator.load(run).inputs(paths)`, and only crop and normalise them as `model.pretrained_cfg` says.
"""
_FIELD_STEP = (
    "exposed_field(search=field.WIDE_SEARCH): crop to its box, and stretch the contrast until {:.0%} is "
    "black and as much white"
)
_STEPS = "This model also needs these steps on that grey image, before `transform`:\n\n"


@torch.no_grad()
@true_float32()
def export_timm(load: Callable[[], Annotator], source: Path, out: Path, force: bool) -> str:
    """Write a model's backbone for timm by the rules for ``--out``, and return the folder's README.

    Args:
        load: Returns the model. It is called only after the output folder has been checked.
        source: The model's folder, which must not be written to.
    """
    with output_folder(out, "export", force, [source]) as folder:
        annotator = load()
        backbone = _backbone_of(annotator)
        noise = torch.rand(2, 3, backbone.size, backbone.size, generator=torch.Generator().manual_seed(0))
        classifier = _with_classifier(annotator, backbone, noise)
        network = backbone.network if classifier is None else classifier
        write_json(folder / "config.json", _config(network, backbone, annotator.classes))
        write_tensors(folder / "model.safetensors", network.state_dict())
        _require_same_in_timm(folder, network, backbone, backbone.normalised(noise))
        outputs = _outputs_note(annotator, backbone, classifier is not None)
        note = "\n".join([_USAGE, outputs, _input_note(annotator, backbone)])
        write_text(folder / "README.md", note)
    return note


def _backbone_of(annotator: Annotator) -> Backbone:
    if annotator.ensemble:
        raise IrmanetError(
            "An ensemble has no single backbone. Export each member's run, or use --format onnx."
        )
    backbone = next((part for part in annotator.embed.modules() if isinstance(part, Backbone)), None)
    if backbone is None or backbone.is_custom:
        reason = "has no backbone" if backbone is None else "has a backbone of your own class"
        hint = "" if any(traits.no_export for traits in annotator.part_traits) else " Use --format onnx."
        raise IrmanetError(f"--format timm exports one of timm's networks, and this model {reason}.{hint}")
    return backbone


def _with_classifier(annotator: Annotator, backbone: Backbone, images: Tensor) -> Any:
    """Build the network with the model's head as its classifier, or return None if timm pools otherwise."""
    head = annotator.head
    if annotator.embed is not backbone or not isinstance(head, LinearHead) or backbone.grid > 1:
        return None
    # The field features are the embedding without the central crop, which timm's transform makes.
    inputs, embeddings = backbone.normalised(images), backbone.field_features(images, backbone.size)
    logits = head.layers(embeddings) / annotator.calibration.temperature + annotator.calibration.bias
    weight, bias = _folded(annotator, head)
    for network in _candidates(backbone, len(annotator.classes)):
        layer = network.get_classifier()
        if not isinstance(layer, nn.Linear | nn.Conv2d) or layer.bias is None:
            continue
        if layer.weight.numel() == weight.numel():
            layer.weight.copy_(weight.view_as(layer.weight))
            layer.bias.copy_(bias)
            pooled = network.forward_head(network.forward_features(inputs), pre_logits=True).flatten(1)
            if _agree(pooled, embeddings) and _agree(network(inputs), logits):
                return network
    return None


def _candidates(backbone: Backbone, classes: int) -> Iterator[Any]:
    """Yield the trained network with a new classifier, in each of timm's ways that may pool by the mean."""
    trained = backbone.network
    arguments: dict[str, Any] = timm.models.get_model_args(trained) | {"num_classes": classes}
    # A transformer pools by its class token. Told to average, it would move its last norm behind the mean.
    averaging: dict[str, Any] = {"global_pool": "avg"}
    averaging |= {"fc_norm": False} if "fc_norm" in inspect.signature(type(trained)).parameters else {}
    for options in (arguments, arguments | averaging):
        try:
            network = timm.create_model(trained.pretrained_cfg["architecture"], **options)
            network.load_state_dict(trained.state_dict(), strict=False)
        except (AssertionError, RuntimeError, TypeError, ValueError):  # Not every family has each pooling.
            continue
        yield network.eval()


def _folded(annotator: Annotator, head: LinearHead) -> tuple[Tensor, Tensor]:
    """Fold the head's batch norm, its linear layer and the calibration into one weight and one bias."""
    norm, _, linear = head.layers
    assert isinstance(linear, nn.Linear)
    weight, bias = linear.weight.double(), linear.bias.double()
    if isinstance(norm, nn.BatchNorm1d):
        scale = norm.weight / (norm.get_buffer("running_var").double() + norm.eps).sqrt()
        weight, bias = weight * scale, bias + weight @ (norm.bias - norm.get_buffer("running_mean") * scale)
    temperature = annotator.calibration.temperature
    return weight / temperature.reshape(-1, 1), bias / temperature + annotator.calibration.bias


def _config(network: Any, backbone: Backbone, classes: list[str]) -> dict[str, Any]:
    listed, arguments = network.pretrained_cfg, timm.models.get_model_args(network)
    if backbone.taps:  # Cutting a network has also taken away its pooling.
        arguments.pop("global_pool", None)
    return {
        "architecture": listed["architecture"],
        "num_classes": network.num_classes,
        **({"label_names": classes} if network.num_classes else {}),
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": [3, backbone.size, backbone.size],
            "interpolation": "bilinear",
            "crop_pct": backbone.centre,
            "crop_mode": "squash",
            # By way of text, or 0.485 would be written as 0.48500001430511475.
            "mean": [float(str(value)) for value in backbone.mean.flatten().numpy()],
            "std": [float(str(value)) for value in backbone.std.flatten().numpy()],
            **{key: listed[key] for key in _STRUCTURE if key in listed},
        },
    }


def _require_same_in_timm(folder: Path, network: Any, backbone: Backbone, inputs: Tensor) -> None:
    """Load the folder as a user will. timm converts a family's weights on loading, which may go wrong."""
    name = network.pretrained_cfg["architecture"]
    try:
        loaded = timm.create_model(f"{LOCAL_DIR}{folder}", pretrained=True).eval()
    except Exception as error:  # Each family converts with code of its own.
        if backbone.taps:
            raise IrmanetError(
                f"This model keeps {name} only up to its last tap, and timm loads only whole networks. "
                "The network stayed frozen, so use the weights that the run started from, or --format onnx."
            ) from error
        raise IrmanetError(f"timm cannot load {name} from a folder: {first_line(error)}") from error
    if not _agree(_outputs(loaded, inputs), _outputs(network, inputs)):
        raise IrmanetError(f"timm changes the weights of {name} when it loads them. Use --format onnx.")


def _outputs(network: Any, inputs: Tensor) -> Tensor:
    """The logits or, without a classifier, the last feature map."""
    outputs = network(inputs) if network.num_classes else network.forward_features(inputs)
    return outputs if isinstance(outputs, Tensor) else outputs[-1]


def _agree(values: Tensor, expected: Tensor) -> bool:
    tolerance = _TOLERANCE * expected.abs().max().item()
    return values.shape == expected.shape and torch.allclose(values, expected, rtol=0, atol=tolerance)


def _outputs_note(annotator: Annotator, backbone: Backbone, has_classifier: bool) -> str:
    if annotator.embed is not backbone:
        return _FROZEN
    if not has_classifier:
        grid = f"{backbone.grid}x{backbone.grid}"
        return (_ON_A_GRID.format(grid=grid) if backbone.grid > 1 else _OTHER_HEAD) + _UNTRAINED
    if not (thresholds := annotator.thresholds):
        return _LOGITS.format(activation="softmax")
    fallback = "Where none is, it has its likeliest label.\n" if thresholds.at_least_one else ""
    return _LOGITS.format(activation="sigmoid") + _LABELS.format(values=list(thresholds.values)) + fallback


def _input_note(annotator: Annotator, backbone: Backbone) -> str:
    prepare = annotator.prepare
    note = _INPUT.format(side=prepare.resolution.side) + _DEEP * (prepare.resolution.bits > 8)
    if annotator.embed is not backbone or not isinstance(prepare, SquareImages):
        return note
    strengths = {layer.name: layer.strength for layer in prepare.layers}
    keys = {"clahe": "clahe_limit", "nlmeans": "nlmeans_strength"}
    settings = "".join(f", {key}={strengths[name]}" for name, key in keys.items() if name in strengths)
    steps = (
        [f"Layered({[layer.name for layer in prepare.layers]}{settings})"]
        if set(strengths) != {"original"}
        else []
    )
    steps += [_FIELD_STEP.format(prepare.stretch.clipped)] if isinstance(prepare, SquareFields) else []
    steps += [f"PadToSquare({prepare.paddings[0]!r})"] if prepare.paddings[0] != "squash" else []
    return note + (_STEPS + "".join(f"    irmanet.ops.{step}\n" for step in steps) if steps else "")
