"""A model's folder: a description in JSON and weights in safetensors, so that opening it runs no code."""

from pathlib import Path
from typing import Any

from irmanet.core.files import read_json, replacing, write_json
from irmanet.core.tensor_files import Tensors, read_tensors, write_tensors
from irmanet.errors import IrmanetError

FORMAT = 3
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


def write_folder(folder: Path, description: dict[str, Any], weights: Tensors) -> None:
    with replacing(folder) as partial:
        write_json(partial / _DESCRIPTION, {"format": FORMAT, **description})
        write_tensors(partial / _WEIGHTS, weights)
