"""Exact search by embedding, guided by class probabilities as in the Radon paper's Algorithm 2."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from irmanet.errors import IrmanetError
from irmanet.files import require_format
from irmanet.settings import Settings
from irmanet.tensor_files import read_tensors, write_tensors

FORMAT = 2
NO_CLASS = -1
INDEX_FILE = "index.safetensors"
_REMEASURED = 32
_ROWS_AT_ONCE = 128


class Ranking(Settings):
    """How matches are ordered.

    Attributes:
        top_classes: Images of this many most probable classes come first; None treats all alike.
        weighted: Divide a distance by one plus the probability of the image's class.
        distance: ``cosine`` is the Euclidean distance between embeddings of length one.
    """

    top_classes: PositiveInt | None
    weighted: bool
    distance: Literal["euclidean", "cosine"]


class Entry(NamedTuple):
    """An indexed image, with its class, whole code and pixel digest where they are known.

    Attributes:
        file: The digest of the file's bytes. Format 1 has none.
        size: The file's size, which with ``modified``, its time in nanoseconds, shows that it is untouched.
    """

    id: str
    path: str
    label: str | None
    code: str | None
    content: str | None
    file: str | None = None
    size: int | None = None
    modified: int | None = None


@dataclass(frozen=True)
class Matches:
    """For each query, positions in the index from best to worst, and their unweighted distances."""

    positions: Tensor
    distances: Tensor


@dataclass(frozen=True)
class Index:
    """An archive's embeddings.

    Attributes:
        classes: Each entry's class number, or ``NO_CLASS``.
        model: The fingerprint of the Annotator that made the embeddings.
        multilabel: Whether the classes are those of ``likeliest_labels``, where having no label is one.
    """

    entries: Sequence[Entry]
    embeddings: Tensor
    classes: Tensor
    ranking: Ranking
    model: str
    multilabel: bool = False

    def search(self, embeddings: Tensor, probabilities: Tensor, top: int | None = None) -> Matches:
        """The ``top`` matches of each query, or the whole archive in order. Ties go to the earlier entry."""
        if self.multilabel:
            probabilities = torch.cat([probabilities, (1 - probabilities).prod(1, keepdim=True)], dim=1)
        queries = F.normalize(embeddings) if self.ranking.distance == "cosine" else embeddings
        scale, squares = self._lengths
        rows = self._candidates(probabilities, top)
        classes, products = self.classes[rows], self._products(queries, rows) * scale[rows]
        distances = (
            (queries.square().sum(1, keepdim=True) + squares[rows] - 2 * products).clamp_(min=0).sqrt_()
        )
        # The expansion above is fast but loses digits for near embeddings, so the leaders are measured again.
        leaders = self._order(distances, probabilities, classes, (top or 0) + _REMEASURED).sort().values
        for query, row, chosen in zip(queries, distances, leaders, strict=True):
            row[chosen] = (self.embeddings[rows[chosen]] * scale[rows[chosen], None] - query).norm(dim=1)
        if top is None:
            order = self._order(distances, probabilities, classes)
        else:
            among_leaders = self._order(distances.gather(1, leaders), probabilities, classes[leaders])
            order = leaders.gather(1, among_leaders[:, :top])
        return Matches(rows[order], distances.gather(1, order))

    def _candidates(self, probabilities: Tensor, top: int | None) -> Tensor:
        """The entries that can be among these queries' matches. Reading the archive takes the time."""
        if top and self.ranking.top_classes:
            likely = ~self._passed_over(probabilities)
            sizes = (self.classes % likely.shape[1]).bincount(minlength=likely.shape[1])
            if (likely * sizes).sum(1).min() >= top and sizes[likely.any(0)].sum() < len(self.embeddings) / 2:
                return likely.any(0)[self.classes].nonzero()[:, 0]
        return torch.arange(len(self.embeddings))

    def _products(self, queries: Tensor, rows: Tensor) -> Tensor:
        if len(rows) == len(self.embeddings):
            return (self.embeddings @ queries.T).T
        parts = [queries @ self.embeddings.index_select(0, part).T for part in rows.split(_ROWS_AT_ONCE)]
        return torch.cat(parts, dim=1)

    def _passed_over(self, probabilities: Tensor) -> Tensor:
        """For each query and class, with ``NO_CLASS`` last, whether it is outside the top classes."""
        ranks = probabilities.argsort(descending=True, stable=True).argsort()
        return F.pad(ranks >= (self.ranking.top_classes or ranks.shape[1]), (0, 1), value=True)

    def _order(
        self, distances: Tensor, probabilities: Tensor, classes: Tensor, most: int | None = None
    ) -> Tensor:
        # One more column stands for NO_CLASS, which is improbable and never among the top classes.
        columns = (classes % (probabilities.shape[1] + 1)).expand_as(distances)
        scores = distances.double()
        if self.ranking.weighted:
            scores = scores / (1 + F.pad(probabilities, (0, 1)).gather(1, columns))
        if self.ranking.top_classes:
            passed_over = self._passed_over(probabilities).gather(1, columns)
            scores = scores + passed_over * (scores.amax(1, keepdim=True) + 1)
        if most is None:
            return scores.argsort(stable=True)
        return scores.topk(min(most, scores.shape[1]), largest=False).indices

    @cached_property
    def _lengths(self) -> tuple[Tensor, Tensor]:
        """What scales each embedding for comparison, and its squared length after that."""
        lengths = self.embeddings.norm(dim=1)
        scale = (
            1 / lengths.clamp(min=1e-12) if self.ranking.distance == "cosine" else torch.ones_like(lengths)
        )
        return scale, (lengths * scale).square()

    def only(self, positions: list[int]) -> "Index":
        """The entries at these rising positions."""
        if len(positions) == len(self.entries):
            return self
        entries = [self.entries[at] for at in positions]
        return replace(
            self, entries=entries, embeddings=self.embeddings[positions], classes=self.classes[positions]
        )

    def extended(self, other: "Index") -> "Index":
        """Both archives. Where both have a path, the other's entry replaces this one's."""
        replaced = {entry.path for entry in other.entries}
        kept = self.only([at for at, entry in enumerate(self.entries) if entry.path not in replaced])
        return Index(
            [*kept.entries, *other.entries],
            torch.cat([kept.embeddings, other.embeddings]),
            torch.cat([kept.classes, other.classes]),
            self.ranking,
            self.model,
            self.multilabel,
        )

    def save(self, folder: Path) -> None:
        self.write(folder / INDEX_FILE)

    def write(self, file: Path) -> None:
        # One file, so that adding to an index either happens whole or not at all.
        entries = torch.frombuffer(bytearray(json.dumps(list(self.entries)).encode()), dtype=torch.uint8)
        notes = {"format": FORMAT, "model": self.model, "ranking": self.ranking.model_dump()}
        write_tensors(
            file,
            {"vectors": self.embeddings, "classes": self.classes, "entries": entries},
            notes | ({"multilabel": True} if self.multilabel else {}),
        )

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / INDEX_FILE).is_file()

    @classmethod
    def load(cls, folder: Path, model: str | None = None) -> "Index":
        """Open an index, unless another model than this one built it."""
        if not cls.exists(folder):
            raise IrmanetError(f"{folder} holds no index. Build one with `irmanet index`.")
        tensors, notes = read_tensors(folder / INDEX_FILE)
        require_format(folder / INDEX_FILE, notes, FORMAT)
        if model not in (None, notes["model"]):
            raise IrmanetError(
                f"{folder} was built by another model, whose embeddings cannot be compared with this one's. "
                "Use that model, or build a new index."
            )
        entries = [Entry(*entry) for entry in json.loads(tensors["entries"].numpy().tobytes())]
        ranking, multilabel = Ranking(**notes["ranking"]), notes.get("multilabel", False)
        return cls(entries, tensors["vectors"], tensors["classes"], ranking, notes["model"], multilabel)


def likeliest_labels(labels: Tensor, probabilities: Tensor) -> Tensor:
    """The class that each image is indexed under: the likeliest of its labels or, with none, one more.

    Args:
        labels: ``(images, labels)``, each 1, 0, or ``NO_CLASS`` if it is unknown.
    """
    without = torch.where((labels == NO_CLASS).all(1), NO_CLASS, labels.shape[1])
    return torch.where((labels == 1).any(1), probabilities.where(labels == 1, -1).argmax(1), without)
