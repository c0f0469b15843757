"""A model's networks as ONNX."""

import json
import logging
import warnings
from pathlib import Path

import torch

from irmanet.annotator.annotator import Annotator
from irmanet.annotator.parts import describe_part
from irmanet.data.features import GivenVectors
from irmanet.data.images import WORKING_SIDE
from irmanet.errors import IrmanetError
from irmanet.files import replacing
from irmanet.models.heads import Head
from irmanet.ops import to_unit

_NOTE = """\
Input `inputs`: float32 {shape}, any batch size.
Outputs: `vectors`, to search by, and `probabilities`, in the order of the metadata `classes`.

This preprocessing stays outside the file:
{steps}
Its settings: {settings}

With irmanet, `Annotator.load(run).inputs(paths)` does all of it.
"""
_READING = (
    "- Read the radiograph upright and with bone white, scale it down to at most "
    f"{WORKING_SIDE} pixels, and round it to 8 bits.\n"
)
_STEPS = {
    "square_images": _READING
    + "- Compute each of `layers` at the image's own shape, as one channel each.\n"
    + "- Make it square by `padding`, scale it to `size`, round to 8 bits, and divide by 255.\n"
    + "The network's mean and standard deviation are inside the file.",
    "feature_vectors": _READING
    + "- Divide by 255, pad with black to a centred square, and scale it to `size`.\n"
    + "- Compute one row: Radon projections divided by their maxima, HOG, or pixels.\n"
    + "Standardising is inside the file.",
    "given_vectors": "- Compute the features that the model was trained on. Standardising is inside.",
}


def export_onnx(annotator: Annotator, path: Path) -> str:
    """Write ``embed`` and ``head`` as one graph, and return the note on what is not in it."""
    if not isinstance(annotator.head, Head):
        raise IrmanetError("Only networks can be exported, and this model is a forest.")
    if isinstance(annotator.prepare, GivenVectors):
        example = torch.zeros(2, annotator.embed.get_buffer("mean").numel())
    else:
        example = to_unit(annotator.prepare([torch.zeros(1, 64, 64, dtype=torch.uint8)] * 2))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            annotator,
            (example,),
            input_names=["inputs"],
            output_names=["vectors", "probabilities"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    assert program is not None
    prepare = describe_part(annotator.prepare)
    shape = f"(batch, {', '.join(map(str, example.shape[1:]))})"
    note = _NOTE.format(shape=shape, steps=_STEPS[prepare["kind"]], settings=json.dumps(prepare["arguments"]))
    program.model.doc_string = note
    program.model.metadata_props.update(classes=json.dumps(annotator.classes), prepare=json.dumps(prepare))
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    with replacing(path) as partial:
        program.save(partial, external_data=False)
    return note
