"""A patient's disc: a DICOMDIR beside the images, a viewer, and often the same images again as JPEG."""

from collections.abc import Sequence
from pathlib import Path

from irmanet.data.readers.dicom.files import if_dicom, open_dicom

DICOMDIR = "dicomdir"


def radiographs_on_disc(directory: Path, files: Sequence[Path]) -> list[Path]:
    """Those of a disc's files that are DICOM. If there is none, the DICOMDIR is a leftover, and all count.

    A file that the DICOMDIR lists counts even if it is damaged, so that it is reported. So does DICOM that
    was added later.
    """
    listed = if_dicom(directory, lambda: _listed(directory)) or set()
    radiographs = [
        file
        for file in files
        if file.relative_to(directory.parent).as_posix().casefold() in listed
        or file.suffix.lower() == ".dcm"
        or if_dicom(file, lambda: True)
    ]
    return radiographs or list(files)


def _listed(directory: Path) -> set[str]:
    """The paths in a DICOMDIR, without case, which depends on how the disc is mounted."""
    paths = (record.get("ReferencedFileID") for record in open_dicom(directory).DirectoryRecordSequence)
    return {(path if isinstance(path, str) else "/".join(path)).casefold() for path in paths if path}
