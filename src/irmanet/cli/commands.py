"""The commands. Each is a module with a ``run``, which imports what it needs only when it is called."""

from importlib import import_module
from types import ModuleType

# By the module's place below irmanet.cli.
_SUMMARIES = {
    "experiments.train": "train, test and save a model; with -m, a whole sweep",
    "experiments.resume": "continue a run or a sweep",
    "experiments.runs": "list runs with their status, result and size",
    "experiments.rm": "remove runs, and free their space",
    "experiments.ui": "compare runs in the MLflow UI",
    "experiments.report": "compare runs in tables, with intervals and tests",
    "experiments.ensemble": "combine runs into one model",
    "inference.predict": "annotate files or folders",
    "inference.explain": "draw heat maps of where a model looked",
    "inference.evaluate": "score a trained model on other labelled data",
    "inference.index": "build a searchable archive, or add to one",
    "inference.search": "find similar radiographs",
    "inference.export": "write a model's network as ONNX",
    "datasets.check": "read a data set, and report its counts and problems",
    "datasets.audit": "find wrong labels, copies, negatives, turned images and outliers",
    "datasets.suggest": "choose the images to label next",
    "datasets.preview": "draw the six inputs and the Radon projections of an image",
    "datasets.score": "the official IRMA error of a file of predictions",
    "completion": "the script for Tab completion in bash, zsh or fish",
}
_MODULES = {module.rpartition(".")[2]: module for module in _SUMMARIES}
SUMMARIES = {name: _SUMMARIES[module] for name, module in _MODULES.items()}


def command_module(name: str) -> ModuleType:
    return import_module(f"irmanet.cli.{_MODULES[name]}")
