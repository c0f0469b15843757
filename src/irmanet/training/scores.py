"""The validation curves that need all of a validation's predictions at once: AUROC and the scheme's error."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer

from irmanet.irma import Scheme
from irmanet.irma.error import image_error
from irmanet.training.curves import AUROC
from irmanet.training.labeller import Labeller
from irmanet.training.lightning_internals import after_module, logged_names
from irmanet.training.monitor import error_curve


class ValidationScores(Callback):
    """Logs ``val_auroc`` and the scheme's error, unless the user's code logs a value of that name.

    In a stage, each of DDP's processes validates on all images, so nothing has to be gathered.

    Attributes:
        logged: The names that this callback logged in the latest validation.
    """

    def __init__(self, scheme: Scheme | None, classes: Sequence[str]) -> None:
        self._scheme, self._classes = scheme, classes
        self.logged: set[str] = set()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.validated, self.logged = [], set()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        after_module(pl_module, "on_validation_epoch_end", partial(self._log, trainer, pl_module))

    def _log(self, trainer: Trainer, module: Labeller) -> None:
        batches, module.validated = module.validated, None
        if not batches:  # A subclass's step gives no logits.
            return
        probabilities, targets = (torch.cat(parts).cpu().numpy() for parts in zip(*batches, strict=True))
        if probabilities.shape != (len(targets), module.num_classes):  # A subclass's logits of its own.
            return
        values = {AUROC: macro_auroc(probabilities, targets)}
        if self._scheme and (name := error_curve(self._scheme)):
            weights = None if module.val_weights is None else module.val_weights.cpu().numpy()[targets]
            if self._scheme.is_regression:
                centres = self._scheme.places(self._classes)
                errors = abs(probabilities @ centres - centres[targets])
            else:
                errors = image_errors(self._scheme, self._classes, targets, probabilities.argmax(1))
            values[name] = float(np.average(errors, weights=weights))
        taken = logged_names(trainer)
        for name, value in values.items():
            if value is not None and name not in taken:
                module.log(name, value if np.isfinite(probabilities).all() else np.nan, sync_dist=True)
                self.logged.add(name)


def macro_auroc(probabilities: np.ndarray, targets: np.ndarray) -> float | None:
    """Return the mean one-vs-rest AUROC of the classes with positives and negatives, or None without any.

    Each class's value equals scikit-learn's ``roc_auc_score``. A call of that or of torchmetrics for each
    class would take longer than an epoch on cached features, and torchmetrics counts an absent class as 0.

    Args:
        probabilities: ``(N, classes)``.
        targets: ``(N,)`` class numbers, or ``(N, classes)`` of 1, 0 and a negative number for unknown.
    """
    areas = []
    for number in np.unique(targets) if targets.ndim == 1 else range(targets.shape[1]):
        truth = targets == number if targets.ndim == 1 else targets[:, number]
        scores = np.ascontiguousarray(probabilities[:, number])
        positives, negatives = scores[truth > 0], np.sort(scores[truth == 0])
        if pairs := len(positives) * len(negatives):
            # The share of pairs in which the positive has the higher score. A tie counts half.
            lower = sum(negatives.searchsorted(positives, side).sum() for side in ("left", "right"))
            areas.append(lower / (2 * pairs))
    return float(np.mean(areas)) if areas else None


def image_errors(scheme: Scheme, classes: Sequence[str], truths: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Return each image's error from class numbers. Each pair of classes is scored once."""
    pairs, inverse = np.unique(truths.astype(np.int64) * len(classes) + given, return_inverse=True)
    numbers = (divmod(pair, len(classes)) for pair in pairs.tolist())
    return np.array([image_error(scheme, classes[true], classes[other]) for true, other in numbers])[inverse]
