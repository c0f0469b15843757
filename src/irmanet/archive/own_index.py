"""The index that a run or an ensemble keeps of its training images."""

from pathlib import Path

from irmanet.annotator.storage import model_folder
from irmanet.retrieval import Index


def own_index(run: Path) -> Path | None:
    """The index of a model's training images, if the model is still in its run."""
    home = model_folder(run).resolve().parent
    return home / "index" if keeps_own_index(home) and Index.exists(home / "index") else None


def keeps_own_index(folder: Path) -> bool:
    """Whether a folder is a run or an ensemble, whose ``index/`` holds the training images."""
    return any((folder / name).is_file() for name in ("run.json", "ensemble.json"))
