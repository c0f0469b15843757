"""A run's two newest checkpoints, written whole or not at all."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import CheckpointIO

from irmanet.core.files import replacing, require_format
from irmanet.core.tensor_files import Tensors
from irmanet.core.terminal import tell

FORMAT = 3
_FINISHED = "finished"


class Checkpoints(CheckpointIO):
    """Lightning's own writer goes through the temporary folder and swallows a refused write.

    Args:
        stage: The name of the stage that new checkpoints belong to, after its fold's.
    """

    def __init__(self, folder: Path, stage: str = _FINISHED) -> None:
        super().__init__()
        self.last, self._previous, self._stage = folder / "last.ckpt", folder / "previous.ckpt", stage

    def whole(self) -> Iterator[Path]:
        """The checkpoints that are not damaged, newest first."""
        for path in filter(Path.exists, (self.last, self._previous)):
            if _is_damaged(path):
                tell(f"{path} is damaged, so training goes on from what was saved before it.")
                # Out of the way, or it would take the place of the good one at the next save.
                path.replace(path.with_suffix(".damaged"))
            else:
                yield path

    def is_newest(self, path: Path) -> bool:
        """Whether resuming would take this file. Unlike ``whole``, this moves nothing."""
        usable = (own for own in (self.last, self._previous) if own.exists() and not _is_damaged(own))
        return path == next(usable, None)

    def newest(self) -> Path | None:
        """The stage's newest checkpoint that is whole."""
        for path in self.whole():
            label = self.load_checkpoint(path).get("irmanet", {})
            require_format(path, label, FORMAT)
            return path if label["stage"] == self._stage else None
        return None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # DDP also hands its final weights back through this method, under another name.
        self.write(checkpoint, Path(path), rotate=Path(path) == self.last)

    def write(self, checkpoint: dict[str, Any], path: Path, rotate: bool = False) -> None:
        """With ``rotate``, the file that is replaced becomes the previous checkpoint."""
        if path in (self.last, self._previous):
            checkpoint = {**checkpoint, "irmanet": {"format": FORMAT, "stage": self._stage}}
        with replacing(path) as partial:
            with partial.open("wb") as file:
                try:
                    torch.save(checkpoint, file)
                except RuntimeError as error:
                    # Closing the archive hides the failed write behind its own error.
                    raise error.__context__ or error from None
            if rotate and path.exists():
                path.replace(self._previous)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)

    def keep_only(self, spare: Mapping[str, torch.Tensor]) -> None:
        """Once the model is saved, all that extending needs are the weights that it leaves out."""
        self.save_checkpoint({"state_dict": {name: value.cpu() for name, value in spare.items()}}, self.last)

    def spare(self) -> Tensors:
        return self.load_checkpoint(self.last)["state_dict"]


def _is_damaged(path: Path) -> bool:
    """torch itself never looks at the checksums. A file that merely cannot be read now raises instead."""
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is not None
        except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
            return True
