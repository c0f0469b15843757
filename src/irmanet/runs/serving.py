"""Saves a run's model as an MLflow pyfunc model, and serves it. Nothing is pickled."""

import os
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from irmanet.archive.predictions import columns_of, prediction_row
from irmanet.core.files import write_text
from irmanet.irma import Terms
from irmanet.models.annotator import Annotator
from irmanet.models.annotator.storage import TRUST_VARIABLE
from irmanet.runs.layout import File


def write_model(folder: Path, annotator: Annotator) -> None:
    """Save the model of a run or an ensemble, with the ``MLmodel`` file that MLflow loads it by."""
    annotator.save(folder / File.MODEL, in_run=True)
    # No environment is declared: MLflow would install whatever an index calls `irmanet`.
    flavour = {"loader_module": __name__, "data": "."}
    signature = {"inputs": '[{"type": "binary", "name": "image", "required": true}]', "outputs": None}
    declaration = {"flavors": {"python_function": flavour}, "signature": signature}
    write_text(folder / File.MODEL / "MLmodel", yaml.safe_dump(declaration))


class _Service:
    def __init__(self, annotator: Annotator) -> None:
        self._annotator, self._terms = annotator, Terms()

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """One row for each posted file. A request holds a file's bytes, and never names one on the server."""
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, str(number)) for number in range(len(model_input))]
            for path, content in zip(paths, model_input["image"], strict=True):
                path.write_bytes(content)
            rows = [
                prediction_row(result, self._annotator.scheme, self._terms)
                for result in self._annotator.stream(paths)
            ]
        return pd.DataFrame(rows, columns=columns_of(self._annotator.scheme), dtype=object).drop(
            columns="image"
        )


def _load_pyfunc(path: str) -> _Service:
    """MLflow's entry point."""
    return _Service(Annotator.load(path, trust=os.environ.get(TRUST_VARIABLE, "").replace(",", " ").split()))
