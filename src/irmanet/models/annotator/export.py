"""Exporting a model's networks to ONNX."""

import json
import logging
import shutil
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from onnxscript import ir

from irmanet.core.files import replacing, write_text
from irmanet.core.outputs import output_file
from irmanet.errors import IrmanetError, first_line
from irmanet.models.annotator.annotator import Annotator
from irmanet.models.annotator.storage import describe_part, is_part
from irmanet.models.inputs.prepare import Prepare
from irmanet.ops.constants import constants_of

# An ONNX file is one protobuf message of at most 2 GiB, which must hold the graph too.
_MOST_INLINE_BYTES = 1536 * 2**20
_NOTE = """\
Input `inputs`: float32 {shape}, any batch size.
Outputs: `vectors`, the embeddings to search by, and `probabilities`, in the order of the metadata `classes`.
Decoding to the least error, and flags, stay outside the file.

This preprocessing stays outside the file:
{steps}
With irmanet, `Annotator.load(run).inputs(paths)` does all of it.
"""
_LABELS = """\
An image has each label whose probability is above its entry in the metadata `thresholds`.
Where none is, and the metadata `at_least_one` is true, it has its likeliest label.
"""
_FINDING = (
    "An image has the class `positive` if its probability is above `threshold`. Both are in the metadata.\n"
)
_NUMBER = """\
The classes are numbers, and the prediction is their mean under `probabilities`. With their standard deviation
and the metadata `interval`, the 90% interval is that mean +- scale * (standard deviation + least_spread).
"""
_REDUCED = (
    "irmanet decodes large JPEG and JPEG 2000 images at a reduced size, which moves grey levels slightly.\n"
)
_EXTERNAL = "The weights are in {name}. Keep it under that name, in the same folder as the ONNX file.\n"
_JOINING = "The input is these members' inputs, each flattened, end to end.\n"
_READING = (
    "- Read the radiograph upright and with bone white, scale it down to at most "
    "{side} pixels, and round it to {bits} bits.\n"
)
_STEPS = {
    "square_images": _READING
    + "- Compute each of `layers` at the image's own shape, as one channel each.\n"
    + "- Make it square by its entry in `paddings`, scale it to `size`, round to {bits} bits, "
    + "and divide by {white}.\n"
    + "The network's mean and standard deviation are inside the file.",
    "square_fields": _READING
    + "- Compute each of `layers` at the image's own shape, as one channel each.\n"
    + "- Crop all to the first one's `irmanet.ops.exposed_field`, with `irmanet.ops.field.WIDE_SEARCH`, and\n"
    + "  stretch each between its 1st and 99th percentile. Make it square by its entry in `paddings`, scale\n"
    + "  it to `size`, round to {bits} bits, and divide by {white}.\n"
    + "The network's mean and standard deviation are inside the file.",
    "views_and_field": _READING
    + "- Compute each of `layers` at the image's own shape, and make it square by its entry in `paddings`.\n"
    + "- Crop the radiograph to `irmanet.ops.exposed_field`, stretch it between its 1st and 99th\n"
    + "  percentile, and pad it with black to a centred square.\n"
    + "- With `negatives`, add the same views again, each inverted before it is made square.\n"
    + "- Scale them to `size`, round to 8 bits, and divide by 255. Each view is one channel.\n"
    + "The network's mean and standard deviation, and the correction of rotated and inverted\n"
    + "images, are inside the file.",
    "feature_vectors": _READING
    + "- Divide by 255, pad with black to a centred square, and scale it to `size`.\n"
    + "- Compute one row: Radon projections divided by their maxima, HOG, or pixels.\n"
    + "Standardising is inside the file.",
    "given_vectors": "- Compute the features that the model was trained on. Standardising is inside.",
}


def export_onnx(load: Callable[[], Annotator], out: Path, force: bool) -> tuple[str, list[Path]]:
    """Write a model as ONNX by the rules for ``--out``, and return its note and the files written.

    A note on what stays outside the graph is written beside ``out``, and so are weights too large for it.

    Args:
        load: Returns the model. It is called only after the output paths have been checked.
    """
    note_file, weights_file = (out.with_name(f"{out.name}.{suffix}") for suffix in ("txt", "data"))
    with output_file(out, "export", force) as network, output_file(note_file, "export", force) as text:
        model, note = _graph(load())
        tensors = (value.const_value for value in model.graph.initializers.values())
        external = sum(tensor.nbytes for tensor in tensors if tensor is not None) > _MOST_INLINE_BYTES
        model.doc_string = note = note + (_EXTERNAL.format(name=weights_file.name) if external else "")
        write_text(text, note)
        with (
            output_file(weights_file, "export", force) if external else nullcontext() as weights,
            replacing(network) as partial,
        ):
            # The graph refers to the weights' file by name, so that file is written under its final name.
            ir.save(model, partial, external_data=weights_file.name if weights else None)
            if weights:
                shutil.move(partial.with_name(weights_file.name), weights)
    return note, [out, *([weights_file] if external else []), note_file]


def _steps(prepare: Prepare) -> str:
    """Say how a part turns a radiograph into its input."""
    (side, bits, _), described = prepare.resolution, describe_part(prepare)
    steps = _STEPS[described["kind"]].format(side=side, bits=bits, white=2**bits - 1)
    return f"{steps}\nIts settings: {json.dumps(described['arguments'])}\n"


def _graph(annotator: Annotator) -> tuple[ir.Model, str]:
    """Return the ONNX graph from inputs to probabilities, and the note on what stays outside it."""
    for traits in annotator.part_traits:
        if traits.no_export:
            raise IrmanetError(f"Only networks can be exported, and this model has {traits.no_export}.")
    example = torch.zeros(2, *annotator.input_shape)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                annotator,
                (example,),
                input_names=["inputs"],
                output_names=["vectors", "probabilities"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise IrmanetError(f"torch.onnx cannot export this model's backbone: {reason}") from error
    assert program is not None
    parts: list[Any] = list(filter(is_part, annotator.prepare.modules()))
    prepares: list[Any] = [describe_part(part) | {"constants": constants_of(part)} for part in parts]
    steps = list(map(_steps, parts))
    note = _NOTE.format(
        shape=f"(batch, {', '.join(map(str, annotator.input_shape))})",
        steps="\n".join([_JOINING, *steps] if len(steps) > 1 else steps),
    )
    note += _REDUCED if any(annotator.readings) else ""
    if thresholds := annotator.thresholds:
        note += _LABELS
        program.model.metadata_props.update(
            thresholds=json.dumps(thresholds.values), at_least_one=json.dumps(thresholds.at_least_one)
        )
    if annotator.threshold is not None:
        note += _FINDING
        point = {"positive": annotator.positive, "threshold": annotator.threshold}
        program.model.metadata_props.update({key: json.dumps(value) for key, value in point.items()})
    if annotator.interval:
        note += _NUMBER
        program.model.metadata_props.update(interval=annotator.interval.model_dump_json())
    program.model.metadata_props.update(classes=json.dumps(annotator.classes), prepare=json.dumps(prepares))
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, which hold local paths.
    return program.model, note
