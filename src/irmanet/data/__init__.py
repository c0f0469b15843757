"""Data sets: reading files and tables, labels, patients, copies and splits. No torch."""

from irmanet.data.readers.images import UnreadableImageError, read_radiograph

__all__ = ["UnreadableImageError", "read_radiograph"]
