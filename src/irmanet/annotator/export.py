"""A model's networks as ONNX."""

import json
import logging
import warnings
from pathlib import Path

import torch

from irmanet.annotator.annotator import Annotator
from irmanet.annotator.parts import describe_part, is_part
from irmanet.errors import IrmanetError
from irmanet.files import replacing
from irmanet.models.forest import Forest
from irmanet.readers.decoding import WORKING_SIDE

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
_REDUCED = (
    "irmanet decodes large JPEG and JPEG 2000 images at a reduced size, which moves grey levels slightly.\n"
)
_JOINING = "The input is these members' inputs, each flattened, end to end.\n"
_READING = (
    "- Read the radiograph upright and with bone white, scale it down to at most "
    f"{WORKING_SIDE} pixels, and round it to 8 bits.\n"
)
_STEPS = {
    "square_images": _READING
    + "- Compute each of `layers` at the image's own shape, as one channel each.\n"
    + "- Make it square by its entry in `paddings`, scale it to `size`, round to 8 bits, and divide by 255.\n"
    + "The network's mean and standard deviation are inside the file.",
    "views_and_field": _READING
    + "- Compute each of `layers` at the image's own shape, and make it square by its entry in `paddings`.\n"
    + "- Crop the radiograph to `irmanet.ops.exposed_field`, stretch it between its 1st and 99th\n"
    + "  percentile, and pad it with black to a centred square.\n"
    + "- With `negatives`, add the same views again, each inverted before it is made square.\n"
    + "- Scale them to `size`, round to 8 bits, and divide by 255. Each view is one channel.\n"
    + "The network's mean and standard deviation, and undoing turns and negatives, are inside the file.",
    "feature_vectors": _READING
    + "- Divide by 255, pad with black to a centred square, and scale it to `size`.\n"
    + "- Compute one row: Radon projections divided by their maxima, HOG, or pixels.\n"
    + "Standardising is inside the file.",
    "given_vectors": "- Compute the features that the model was trained on. Standardising is inside.",
}


def export_onnx(annotator: Annotator, path: Path) -> str:
    """Write the way from inputs to probabilities as one graph, and return the note on what is not in it."""
    if any(isinstance(part, Forest) for part in annotator.modules()):
        raise IrmanetError("Only networks can be exported, and this model has a forest.")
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
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise IrmanetError(f"torch.onnx cannot export this model's backbone: {reason}") from error
    assert program is not None
    prepares = [describe_part(part) for part in annotator.prepare.modules() if is_part(part)]
    steps = [f"{_STEPS[own['kind']]}\nIts settings: {json.dumps(own['arguments'])}\n" for own in prepares]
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
    program.model.doc_string = note
    program.model.metadata_props.update(classes=json.dumps(annotator.classes), prepare=json.dumps(prepares))
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    with replacing(path) as partial:
        program.save(partial, external_data=False)
    return note
