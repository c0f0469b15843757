"""Data sets: reading files and tables, labels, patients, copies and splits. No torch."""

from irmanet.data.demo import draw_bones
from irmanet.data.readers.images import UnreadableImageError, read_radiograph

__all__ = ["UnreadableImageError", "draw_bones", "read_radiograph"]
