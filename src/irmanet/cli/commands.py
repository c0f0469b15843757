"""The commands. Each is a module with a ``run``, which imports what it needs only when it is called."""

from importlib import import_module
from types import ModuleType

SUMMARIES = {
    "train": "train, test and save a model; with -m, a whole sweep",
    "resume": "continue a run or a sweep",
    "runs": "list runs with their status, result and size",
    "rm": "remove runs, and free their space",
    "ui": "compare runs in the MLflow UI",
    "report": "compare runs in tables, with intervals and tests",
    "ensemble": "combine runs into one model",
    "predict": "annotate files or folders",
    "explain": "draw heat maps of where a model looked",
    "evaluate": "score a trained model on other labelled data",
    "index": "build a searchable archive, or add to one",
    "search": "find similar radiographs",
    "export": "write a model's network as ONNX",
    "check": "read a data set, and report its counts and problems",
    "audit": "find wrong labels, copies, outliers, and inverted or rotated images",
    "suggest": "choose the images to label next",
    "preview": "draw the six inputs and the Radon projections of an image",
    "score": "the official IRMA error of a file of predictions",
    "completion": "the script for Tab completion in bash, zsh or fish",
}


def command_module(name: str) -> ModuleType:
    return import_module(f"irmanet.cli.{name}")
