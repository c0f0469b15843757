"""The flags ``unsure`` and ``unfamiliar``, which ask for review, and how novelty lowers a confidence."""

from typing import Self

import numpy as np

from irmanet.core.settings import Settings
from irmanet.models.novelty import Novelty as Novelty
from irmanet.ops.constants import Constants

# The shares of the validation images that each limit flags.
_UNSURE_SHARE, _UNSUPPORTED_SHARE, _UNFAMILIAR_SHARE = 0.03, 0.045, 0.01
# Neighbours that contradict the head on more of the validation images cannot tell the classes apart.
_MOST_CONTRADICTED = 0.1
_USUAL_SHARE = 0.75  # Of the validation images, whose confidence is their calibrated probability.
_AGREEMENT_POWER, _NOVELTY_POWER = 4.0, 4.0
_LEAST_AGREEMENT = 0.6  # Away from its training images, a head's own probability says little.
_ABOVE_CHANCE = 1.5  # Where neighbours are asked, a probability alone is flagged only this close to chance.
UNCHECKED = "unchecked"
FLAG_MEANINGS = {
    "unsure": "the model doubts this label",
    "unfamiliar": "like nothing that the model was trained on",
    UNCHECKED: "this model cannot tell when it is in doubt",
}


class NeverUnsure(Constants):
    """The probability from which a prediction is never ``unsure``, with two classes and with more."""

    of_two: float
    of_more: float

    def among(self, classes: int) -> float:
        return self.of_two if classes == 2 else self.of_more


NEVER_UNSURE = NeverUnsure(of_two=0.75, of_more=0.5)  # Three to one against one rival, or else even odds.


class Limits(Settings):
    """The limits beyond which an image is flagged. A model without validation images has none.

    The defaults are those of models that were saved without these values, whose confidence never falls.

    Attributes:
        least_probability: An image is ``unsure`` if its likeliest class, or its whole set of labels,
            is less probable than this.
        most_novelty: An image is ``unfamiliar`` if its novelty is above this.
        usual_novelty: Up to this novelty, the confidence is the calibrated probability.
        novelty_power: Beyond ``most_novelty``, confidence falls with this power of the novelty.
        least_support: An image is also ``unsure`` if its support is below this. The support is that
            probability, times the neighbours' agreement to the ``agreement_power``.
        agreement_power: 0 if the neighbours are not asked.
        least_agreement: Beyond ``usual_novelty``, an image is also ``unsure`` if the agreement is below this.
    """

    least_probability: float
    most_novelty: float
    usual_novelty: float = 0.0
    novelty_power: float = 0.0
    least_support: float = 0.0
    agreement_power: float = 0.0
    least_agreement: float = 0.0

    @classmethod
    def of(
        cls,
        top_probabilities: np.ndarray,
        novelties: np.ndarray,
        classes: int,
        headroom: float = 1.0,
        agreements: np.ndarray | None = None,
    ) -> Self:
        """Set the limits at quantiles of held-out images. ``headroom`` comes from the model's ``Novelty``."""
        never_unsure = NEVER_UNSURE.among(classes)
        values = {
            "least_probability": min(never_unsure, np.quantile(top_probabilities, _UNSURE_SHARE)),
            "most_novelty": headroom * np.quantile(novelties, 1 - _UNFAMILIAR_SHARE, method="higher"),
            "usual_novelty": np.quantile(novelties, _USUAL_SHARE),
            "novelty_power": _NOVELTY_POWER,
        }
        if agreements is not None and (agreements < 0.5).mean() <= _MOST_CONTRADICTED:
            supports = top_probabilities * agreements**_AGREEMENT_POWER
            values["least_probability"] = min(values["least_probability"], _ABOVE_CHANCE / classes)
            # Weibull's quantile flags this share of new images even if the held-out images are few.
            least = np.quantile(supports, _UNSUPPORTED_SHARE, method="weibull")
            values["least_support"] = min(never_unsure, least)
            values |= {"agreement_power": _AGREEMENT_POWER, "least_agreement": _LEAST_AGREEMENT}
        return cls(**{name: float(value) for name, value in values.items()})

    def flag(
        self,
        top_probability: float,
        novelty: float,
        classes: int,
        never_unsure: NeverUnsure = NEVER_UNSURE,
        agreement: float = 1.0,
    ) -> str | None:
        if novelty > self.most_novelty:
            return "unfamiliar"
        # The likeliest class is never below chance, so a limit at or below chance would flag nothing.
        least = self.least_probability
        if least <= 1 / classes:
            least = never_unsure.among(classes)
        support = top_probability * agreement**self.agreement_power
        is_disputed = novelty > self.usual_novelty and agreement < self.least_agreement
        return "unsure" if top_probability < least or support < self.least_support or is_disputed else None

    def discount(self, novelty: float, agreement: float) -> float:
        """Return the factor from an image's calibrated probability to its confidence.

        Calibration holds only for images like the held-out ones. The more novel an image is, the more the
        neighbours' disagreement counts, and beyond the limit the novelty itself does.
        """
        if novelty <= self.usual_novelty:
            return 1.0
        span = max(novelty, self.most_novelty) - self.usual_novelty
        weight = self.agreement_power * (novelty - self.usual_novelty) / span
        return float(agreement**weight * min(1.0, self.most_novelty / novelty) ** self.novelty_power)
