"""The losses for several labels an image, whose targets are 1, 0, or negative where a label is unknown."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.models.losses.single_label import LOSS, require_trainable
from irmanet.slots import Choice, Slot, option, shape_of

_SURELY_NOT = -20.0  # A logit that costs a negative nothing.


class LabelLoss(nn.Module):
    """Binary cross-entropy, for each image and label.

    Args:
        log_odds: Of each label among the training images.
        smoothing: How far each target is moved towards its label's prevalence.

    Attributes:
        prior_power: The power of the labels' odds that a network learns under this loss.
    """

    log_odds: Tensor

    def __init__(self, log_odds: Tensor, smoothing: float = 0.0) -> None:
        super().__init__()
        self.prior_power, self._smoothing = 1.0, smoothing
        self.register_buffer("log_odds", log_odds, persistent=False)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothed = targets.lerp((self.prior_power * self.log_odds).sigmoid(), self._smoothing)
        return F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")


class FocalLabelLoss(LabelLoss):
    """Weighs each label by ``(1 - p) ** gamma``, where p is the probability of the right answer."""

    def __init__(self, gamma: float, log_odds: Tensor, smoothing: float = 0.0) -> None:
        if gamma < 0:
            raise ValueError("gamma cannot be negative")
        super().__init__(log_odds, smoothing)
        self._gamma = gamma

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        # With gamma below 1, the gradient at 0 would be infinite.
        wrong = (logits.sigmoid() - targets).abs().clamp(min=1e-12)
        return wrong**self._gamma * super().forward(logits, targets)


class WeightedLabelLoss(LabelLoss):
    """Weighs a label's positives, and its negatives, by their share of the images to the ``-power``."""

    weights: Tensor

    def __init__(self, power: float, log_odds: Tensor, smoothing: float = 0.0) -> None:
        super().__init__(log_odds, smoothing)
        shares = torch.stack([-log_odds, log_odds]).sigmoid()
        # The mean over the training images is 1, so that the same learning rate suits.
        self.register_buffer("weights", shares**-power / (shares ** (1 - power)).sum(0), persistent=False)
        self.prior_power = 1 - power

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.weights[0].lerp(self.weights[1], targets) * super().forward(logits, targets)


class KnownLabels(nn.Module):
    """Any loss on logits and a multi-hot tensor, without the labels that are unknown.

    A user's loss may reduce to one number, so it is shown an unknown label as a negative that was surely
    recognised. That logit is a constant, through which nothing is learnt.
    """

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss
        self.prior_power = loss.prior_power if isinstance(loss, LabelLoss) else 1.0

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        unknown = targets < 0
        value = self.loss(logits.masked_fill(unknown, _SURELY_NOT), targets.clamp(min=0).to(logits.dtype))
        by_label = isinstance(value, Tensor) and value.shape == logits.shape
        return value.masked_fill(unknown, 0.0).sum(1) if by_label else value


_LOSS = Slot(
    LOSS.key,
    nn.Module,
    {
        "cross_entropy": option(LabelLoss),
        "focal": option(FocalLabelLoss, gamma=2.0),
        "weighted": option(WeightedLabelLoss, power=1.0),
    },
)


def log_odds(targets: Tensor) -> Tensor:
    """Of each label, where it is known. Half an image on each side keeps them finite."""
    return (((targets == 1).sum(0) + 0.5) / ((targets == 0).sum(0) + 0.5)).log()


def build_label_loss(choice: Choice, targets: Tensor, smoothing: float = 0.0) -> KnownLabels:
    """For these training targets. Any loss may ask for ``counts``, the positives of each label."""
    recipe = {"log_odds": log_odds(targets), "smoothing": smoothing} if _LOSS.is_built_in(choice) else {}
    return KnownLabels(_LOSS.build(choice, counts=(targets == 1).sum(0).float(), **recipe))


def check_label_loss(choice: Choice, labels: int) -> None:
    """Run the loss on a tiny batch."""
    targets = (torch.arange(3)[:, None] + torch.arange(labels)) % 2
    loss = build_label_loss(choice, targets)
    require_trainable(choice, loss, targets, labels, f"multi-hot targets of {shape_of(targets)}")
