"""The order of matches: by distance, guided by class probabilities as in the Radon paper's Algorithm 2."""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from irmanet.core.settings import Settings

NO_CLASS = -1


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

    def compared(self, embeddings: Tensor) -> Tensor:
        """Return the embeddings between which Euclidean distances are taken: normalised for ``cosine``."""
        return F.normalize(embeddings) if self.distance == "cosine" else embeddings

    def passed_over(self, probabilities: Tensor) -> Tensor:
        """For each query and class, with ``NO_CLASS`` last, whether it is outside the top classes."""
        ranks = probabilities.argsort(descending=True, stable=True).argsort()
        return F.pad(ranks >= (self.top_classes or ranks.shape[1]), (0, 1), value=bool(self.top_classes))

    def divisors(self, probabilities: Tensor) -> Tensor:
        """Return the divisor of distances for each query and class, with ``NO_CLASS`` last."""
        return 1 + F.pad(probabilities, (0, 1)) * self.weighted

    def order(
        self, distances: Tensor, probabilities: Tensor, classes: Tensor, most: int | None = None
    ) -> Tensor:
        """For each query, the columns of ``distances`` from best to worst, or the ``most`` best."""
        columns = (classes % (probabilities.shape[1] + 1)).expand_as(distances)
        scores = distances.double()
        if self.weighted:
            scores = scores / self.divisors(probabilities).gather(1, columns)
        if self.top_classes:
            passed_over = self.passed_over(probabilities).gather(1, columns)
            scores = scores + passed_over * (scores.amax(1, keepdim=True) + 1)
        if most is None:
            return scores.argsort(stable=True)
        return scores.topk(min(most, scores.shape[1]), largest=False).indices
