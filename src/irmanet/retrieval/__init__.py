"""The index of an archive, and how its images are ranked for a query."""

from irmanet.retrieval.index import Index, Matches
from irmanet.retrieval.ranking import NO_CLASS, Ranking
from irmanet.retrieval.storage import Entry

__all__ = ["NO_CLASS", "Entry", "Index", "Matches", "Ranking"]
