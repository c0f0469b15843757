"""Data sets, their labels, patients and splits, working copies and the demo data."""

from irmanet.readers.images import UnreadableImageError, read_radiograph

__all__ = ["UnreadableImageError", "read_radiograph"]
