"""Naming the kinds of file that irmanet does not read, each with the way to one that it reads."""

import re
from pathlib import Path

_START_BYTES = 512
_UNPACK = "unpack it first"
_CONVERT = "save each radiograph as DICOM, TIFF or 16-bit PNG"
_NIFTI = f"a NIfTI or Analyze volume; {_CONVERT}, for example with nibabel or SimpleITK"
_RAW = (
    "raw pixels without a header; read them with numpy.fromfile, in the size and byte order that their "
    f"publisher gives, and {_CONVERT}"
)
_AS_TABLE = 'save it as xlsx or "CSV UTF-8"'

_ARCHIVES = {".zip": "ZIP", ".tar": "tar", ".tgz": "tar", ".tar.gz": "tar", ".7z": "7z", ".rar": "RAR"}
# Files that look like another kind from the inside, or like none.
_BY_ENDING = {
    "dicomdir": "a DICOMDIR, which only lists a disc's images; name the folder that holds it",
    **dict.fromkeys((".nii", ".nii.gz", ".hdr"), _NIFTI),
    **dict.fromkeys((".xls", ".xlsb", ".xlsm", ".ods", ".numbers"), f"another kind of workbook; {_AS_TABLE}"),
    **dict.fromkeys((".arrow", ".feather"), "an Arrow table; save it as Parquet or CSV"),
    **dict.fromkeys((".npy", ".npz"), f"a NumPy file; {_CONVERT}"),
    **dict.fromkeys((".mha", ".mhd"), f"a MetaImage volume; {_CONVERT}, for example with SimpleITK"),
    ".iso": "the image of a disc; mount or unpack it first",
    **{ending: f"a {name} archive; {_UNPACK}" for ending, name in _ARCHIVES.items()},
}
_BY_START = {
    rb"PK\x03\x04": _BY_ENDING[".zip"],
    rb".{257}ustar[\0 ]": _BY_ENDING[".tar"],
    rb"7z\xbc\xaf": _BY_ENDING[".7z"],
    rb"Rar!\x1a": _BY_ENDING[".rar"],
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": f"a compressed file; {_UNPACK}",
    rb".{344}n[+i]1\0|.{4}n[+i]2\0": _NIFTI,
    rb"NRRD000": f"an NRRD volume; {_CONVERT}, for example with SimpleITK",
    rb"\x93NUMPY": _BY_ENDING[".npy"],
    rb"\x89HDF|MATLAB \d": f"an HDF5 or MATLAB file; {_CONVERT}",
    rb"%PDF-": "a PDF document; export its pictures as PNG",
    rb".{4}ftyp(hei[cx]|mif1)": "a HEIC photograph; save it as JPEG or PNG",
    rb".{4}ftyp(isom|mp4|qt)|RIFF.{4}AVI ": "a video; save each frame as a separate file",
    rb"(?i)\s*<(!doctype html|html)": "a web page, as a failed download leaves it; download the file again",
}
_LFS_START = b"version https://git-lfs"


def other_format(path: Path) -> str | None:
    """Say what an unreadable file is and what to do with it, if its name or its first bytes tell."""
    with path.open("rb") as file:
        start, name = file.read(_START_BYTES), path.name.casefold()
    if start.startswith(_LFS_START):
        return "a Git LFS pointer; fetch the file itself with `git lfs pull`"
    kinds = [
        *(kind for ending, kind in _BY_ENDING.items() if name.endswith(ending)),
        *(kind for pattern, kind in _BY_START.items() if re.match(pattern, start, re.DOTALL)),
        *([_RAW] if name.endswith((".raw", ".img", ".bin")) else []),
    ]
    return f"it is {kinds[0]}" if kinds else None


def is_archive(path: Path) -> bool:
    return path.name.casefold().endswith(tuple(_ARCHIVES))
