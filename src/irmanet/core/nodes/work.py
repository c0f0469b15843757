"""Handing work to the other nodes as a pickle on the shared file system."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from irmanet.core.files import writing
from irmanet.core.plugins.instantiate import import_folders, importing_from
from irmanet.errors import IrmanetError

_WORK_PREFIX = ".work-for-nodes-"


@contextmanager
def written_work(work: Callable[[], object], folder: Path) -> Iterator[str]:
    """Pickle work to a temporary file that only this user can read or write, and yield its path."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=_WORK_PREFIX, dir=folder.absolute()) as file:
        with writing(folder):
            pickle.dump(partial(_call, pickle.dumps(work), import_folders()), file)
            file.flush()
            os.fsync(file.fileno())
        yield file.name


def _call(work: bytes, imports: Sequence[str]) -> object:
    """Do pickled work with the user's modules importable, since only node 0 reads ``--config-dir``."""
    with importing_from(imports):
        return pickle.loads(work)()


def read_work(path: Path) -> Callable[[], object]:
    """Unpickle work. Its path has come over the network, so the file must be one that this user wrote."""
    try:
        file = os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb")
    except OSError as error:
        raise IrmanetError(
            f"{path.parent} is not the folder that node 0 sees ({error.strerror}). All nodes must have the "
            "run's folder and output_root on a shared file system, under the same paths."
        ) from error
    with file:
        if not path.name.startswith(_WORK_PREFIX) or os.fstat(file.fileno()).st_uid != os.geteuid():
            raise IrmanetError(f"{path} is not this user's work for the nodes. Run every node as one user.")
        return pickle.load(file)
