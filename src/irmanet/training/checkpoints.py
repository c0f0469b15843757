"""A run's two newest checkpoints, written atomically."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import CheckpointIO

from irmanet.core.files import replacing, require_format
from irmanet.core.tensor_files import Tensors
from irmanet.core.terminal import log

FORMAT = 3
_FINISHED = "finished"


class Checkpoints(CheckpointIO):
    """Writes checkpoints atomically and in place, and reads the newest that is not damaged.

    Lightning's default writer goes through the temporary folder and swallows a refused write.

    Args:
        stage: The name of the stage that new checkpoints belong to, prefixed with its fold's name.
    """

    def __init__(self, folder: Path, stage: str = _FINISHED) -> None:
        super().__init__()
        self.last, self._previous, self._stage = folder / "last.ckpt", folder / "previous.ckpt", stage

    def whole(self) -> Iterator[Path]:
        """The checkpoints that are not damaged, newest first."""
        for path in filter(Path.exists, (self.last, self._previous)):
            if _is_damaged(path):
                log(f"{path} is damaged, so training goes on from what was saved before it.")
                # Moved aside, or the next save would rotate it over the good checkpoint.
                path.replace(path.with_suffix(".damaged"))
            else:
                yield path

    def is_newest(self, path: Path) -> bool:
        """Whether resuming would take this file. Unlike ``whole``, this moves nothing."""
        usable = (file for file in (self.last, self._previous) if file.exists() and not _is_damaged(file))
        return path == next(usable, None)

    def newest(self) -> Path | None:
        """Return the newest undamaged checkpoint, if it belongs to this stage."""
        for path in self.whole():
            label = self.load_checkpoint(path).get("irmanet", {})
            require_format(path, label, FORMAT)
            return path if label["stage"] == self._stage else None
        return None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # DDP also hands its final weights back through this method, under another name.
        self.write(checkpoint, Path(path), rotate=Path(path) == self.last)

    def write(self, checkpoint: dict[str, Any], path: Path, rotate: bool = False) -> None:
        """Write a checkpoint. With ``rotate``, the file that it replaces becomes ``previous.ckpt``."""
        if path in (self.last, self._previous):
            checkpoint = {**checkpoint, "irmanet": {"format": FORMAT, "stage": self._stage}}
        with replacing(path) as partial:
            with partial.open("wb") as file:
                try:
                    torch.save(checkpoint, file)
                except RuntimeError as error:
                    # torch's error on closing the archive hides the failed write.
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
        """Store only the weights that the saved model leaves out, which is all that extending needs."""
        self.save_checkpoint({"state_dict": {name: value.cpu() for name, value in spare.items()}}, self.last)

    def spare(self) -> Tensors:
        return self.load_checkpoint(self.last)["state_dict"]


def _is_damaged(path: Path) -> bool:
    """Test the zip's checksums, which torch never does. A file that cannot be read raises instead."""
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is not None
        except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
            return True
