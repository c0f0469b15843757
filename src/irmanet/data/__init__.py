"""Radiographs, label tables, splits, the cache and the one DataModule."""

from irmanet.data.images import UnreadableImageError, read_radiograph

__all__ = ["UnreadableImageError", "read_radiograph"]
