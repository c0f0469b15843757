"""The flags ``unsure`` and ``unfamiliar``, which mark predictions that a person should review."""

from typing import Self

import numpy as np

from irmanet.core.settings import Settings
from irmanet.ops.constants import Constants

# The shares of the validation images that each limit flags.
_UNSURE_SHARE, _UNFAMILIAR_SHARE = 0.03, 0.01
UNCHECKED = "unchecked"


class NeverUnsure(Constants):
    """The probability from which a prediction is never ``unsure``, with two classes and with more."""

    of_two: float
    of_more: float

    def among(self, classes: int) -> float:
        return self.of_two if classes == 2 else self.of_more


NEVER_UNSURE = NeverUnsure(of_two=0.75, of_more=0.5)  # Three to one against one rival, or else even odds.


class Limits(Settings):
    """The limits beyond which an image is flagged. A model without validation images has none.

    Attributes:
        least_probability: An image is ``unsure`` if its likeliest class, or its whole set of labels,
            is less probable than this.
        most_novelty: An image is ``unfamiliar`` if its novelty is above this.
    """

    least_probability: float
    most_novelty: float

    @classmethod
    def of(
        cls, top_probabilities: np.ndarray, novelties: np.ndarray, classes: int, headroom: float = 1.0
    ) -> Self:
        """Set the limits at quantiles of held-out images. ``headroom`` comes from the model's ``Novelty``."""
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
        # The likeliest class is never below chance, so a limit at or below chance would flag nothing.
        least = (
            self.least_probability if self.least_probability > 1 / classes else never_unsure.among(classes)
        )
        return "unsure" if top_probability < least else None
