"""When an annotation should not be trusted without a look."""

from typing import Self

import numpy as np

from irmanet.core.settings import Settings
from irmanet.ops.constants import Constants

# The shares of the validation images that each limit flags.
_UNSURE_SHARE, _UNFAMILIAR_SHARE = 0.03, 0.01
UNCHECKED = "unchecked"


class NeverUnsure(Constants):
    """The probability from which a class is never unsure, among two classes and among more."""

    of_two: float
    of_more: float

    def among(self, classes: int) -> float:
        return self.of_two if classes == 2 else self.of_more


NEVER_UNSURE = NeverUnsure(of_two=0.75, of_more=0.5)  # Three to one against one rival, or else even odds.


class Limits(Settings):
    """Beyond these an image is flagged. A model that had no validation images has none.

    Attributes:
        least_probability: Of the likeliest class, or of all of an image's labels together. Below it,
            the image is ``unsure``.
        most_novelty: Above it, the image is ``unfamiliar``.
    """

    least_probability: float
    most_novelty: float

    @classmethod
    def of(
        cls, top_probabilities: np.ndarray, novelties: np.ndarray, classes: int, headroom: float = 1.0
    ) -> Self:
        """From held-out images. ``headroom`` is that of the model's ``Novelty``."""
        least = float(np.quantile(top_probabilities, _UNSURE_SHARE))
        return cls(
            least_probability=min(NEVER_UNSURE.among(classes), least),
            most_novelty=headroom * float(np.quantile(novelties, 1 - _UNFAMILIAR_SHARE, method="higher")),
        )

    def flag(
        self, top_probability: float, novelty: float, classes: int, never_unsure: NeverUnsure = NEVER_UNSURE
    ) -> str | None:
        if novelty > self.most_novelty:
            return "unfamiliar"
        # The likeliest class is never below chance, so such a limit would pass even a coin toss.
        least = (
            self.least_probability if self.least_probability > 1 / classes else never_unsure.among(classes)
        )
        return "unsure" if top_probability < least else None
