"""What predicting says of one file."""

from irmanet.annotator import Outputs, Prediction
from irmanet.irma import Scheme, Terms
from irmanet.readers.images import UnreadableImageError

COLUMNS = ("image", "prediction", "confidence", "flag", "terms", "runners_up", "error")
Row = tuple[str, str | None, float | None, str | None, str | None, str | None, str | None]


def prediction_row(
    result: tuple[Prediction, Outputs] | UnreadableImageError, scheme: Scheme, terms: Terms
) -> Row:
    if isinstance(result, UnreadableImageError):
        return str(result.path), None, None, None, None, None, result.reason
    found, _ = result
    words = terms.describe(found.label, scheme.axes)
    others = "; ".join(f"{label} ({probability:.3f})" for label, probability in found.runners_up)
    return str(found.image), found.label, round(found.confidence, 6), found.flag, words, others, None
