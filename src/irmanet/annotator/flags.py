"""When an annotation should not be trusted without a look."""

from typing import Self

import numpy as np

from irmanet.settings import Settings

# The shares of the validation images that each limit flags.
_UNSURE_SHARE, _UNFAMILIAR_SHARE = 0.03, 0.01


class Limits(Settings):
    """Beyond these an image is flagged. A model that had no validation images has none.

    Attributes:
        least_probability: Of the likeliest class; below it, the image is ``unsure``.
        most_novelty: Above it, the image is ``unfamiliar``.
    """

    least_probability: float
    most_novelty: float

    @classmethod
    def of(cls, top_probabilities: np.ndarray, novelties: np.ndarray) -> Self:
        """From held-out images. A class that is likelier than all others together is never unsure."""
        return cls(
            least_probability=min(0.5, float(np.quantile(top_probabilities, _UNSURE_SHARE))),
            most_novelty=float(np.quantile(novelties, 1 - _UNFAMILIAR_SHARE, method="higher")),
        )

    def flag(self, top_probability: float, novelty: float) -> str | None:
        if novelty > self.most_novelty:
            return "unfamiliar"
        return "unsure" if top_probability < self.least_probability else None
