"""The index of an archive, and how its images are ranked for a query."""

from irmanet.models.retrieval.index import Index, Matches
from irmanet.models.retrieval.ranking import NO_CLASS, Ranking
from irmanet.models.retrieval.storage import Entry

__all__ = ["NO_CLASS", "Entry", "Index", "Matches", "Ranking"]
