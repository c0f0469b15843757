"""The index of an archive, and how its images are ranked for a query."""

from irmanet.retrieval.index import NO_CLASS, Entry, Index, Matches, Ranking

__all__ = ["NO_CLASS", "Entry", "Index", "Matches", "Ranking"]
