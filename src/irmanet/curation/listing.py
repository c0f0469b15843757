"""The images that curation looks at, and the labels that it takes them to have."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from irmanet.data.dataset import DataSet
from irmanet.data.folders import FOLDER_COLUMN, read_folder
from irmanet.data.records import Record, by_name
from irmanet.data.sources import FolderSource, UserSource
from irmanet.errors import IrmanetError
from irmanet.irma import CODE_COLUMN, Scheme
from irmanet.readers.dicom_files import is_dicom
from irmanet.readers.files_to_read import files_to_read


def labelled_images(source: UserSource, scheme: Scheme | None) -> tuple[list[Record], Scheme | None]:
    """A data set's records, and the scheme that was named or, if there is an obvious one, that."""
    if isinstance(source, FolderSource) and scheme is None:
        records = read_folder(source.root, need_labels=False)
        if any(record.path.is_file() and is_dicom(record.path) for record in records[:1]):
            return by_name(records), None  # An export's folders are patients or studies.
    else:
        records = source.listed()
    if scheme is None:
        columns = {column for record in records for column in record.labels}
        obvious = [name for name in (CODE_COLUMN, FOLDER_COLUMN) if name in columns] or sorted(columns)
        if not obvious or (len(obvious) > 1 and obvious[0] not in (CODE_COLUMN, FOLDER_COLUMN)):
            return by_name(records), None
        scheme = Scheme(name="irma" if obvious[0] == CODE_COLUMN else "column", column=obvious[0])
    DataSet(records).require_learnable_labels(scheme)
    return by_name(records), scheme


def images_below(path: Path, also: Sequence[Path], without: Iterable[Path]) -> list[Record]:
    """Each file once, named by its resolved path. Those in the folders ``without`` are irmanet's own."""
    if not path.exists():
        raise IrmanetError(f"There is no {path}.")
    own = [folder.resolve() for folder in without if not path.resolve().is_relative_to(folder.resolve())]
    files = {file.resolve(): file for file in (*also, *files_to_read([path]))}
    kept = [name for name in sorted(files) if not any(map(name.is_relative_to, own))]
    if not kept:
        raise IrmanetError(f"There are no image files in {path}.")
    return [Record(str(name), str(path), files[name], {}) for name in kept]
