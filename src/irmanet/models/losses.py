"""The losses for single-label and multi-label classification."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.core.plugins.registry import Choice, Registry, option, shape_of

# A class this much IRMA error further from the true one gets 1/e as much of the smoothing.
_KINSHIP = 0.1
_SURELY_NOT = -20.0  # A logit that costs a negative nothing.


class ClassLoss(nn.Module):
    """Cross-entropy, with optional label smoothing, logit adjustment and a hierarchical term.

    Args:
        counts: The number of training images in each class.
        smoothing: The share of each target that is spread over the classes.
        errors: The error of answering the column's class for the row's. If it is given, the smoothing
            goes to a class's relatives, from whose images a rare class can then learn.
        balance: The logit adjustment: the factor of the log class frequencies added to the logits in
            training. The network then predicts rare classes more readily; 1 treats all as equally common.
        lineages: ``(levels, classes)``, the node that each class has at each level of each axis.
        hierarchy: The weight of the mean cross-entropy over those levels, where a node's probability
            is the sum of its classes'. One network so learns the whole code and every axis, consistently.

    Attributes:
        prior_power: The power of the training images' class prior that a network learns under this loss.
    """

    targets: Tensor
    prior: Tensor
    lineages: Tensor

    def __init__(
        self,
        counts: Tensor,
        smoothing: float = 0.0,
        errors: Tensor | None = None,
        balance: float = 0.0,
        lineages: Tensor | None = None,
        hierarchy: float = 0.0,
    ) -> None:
        super().__init__()
        self.prior_power = 1 - balance
        exact = torch.eye(len(counts))
        spread = (-(torch.zeros_like(exact) if errors is None else errors) / _KINSHIP).softmax(1)
        self.register_buffer("targets", exact.lerp(spread, smoothing), persistent=False)
        self.register_buffer("prior", balance * counts.log(), persistent=False)
        self.register_buffer("lineages", lineages, persistent=False)
        self._hierarchy = hierarchy if lineages is not None and len(lineages) else 0.0

    def forward(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Each image's loss."""
        logs = (logits.float() + self.prior).log_softmax(1)
        losses = -(logs * self.targets[classes]).sum(1)
        if self._hierarchy:
            elsewhere = self.lineages[:, classes, None] != self.lineages[:, None]
            losses = losses - self._hierarchy * logs.masked_fill(elsewhere, -torch.inf).logsumexp(2).mean(0)
        return losses


class FocalLoss(ClassLoss):
    """Focal loss: weighs each image by ``(1 - p) ** gamma``, where p is its true class's probability."""

    def __init__(
        self,
        gamma: float,
        counts: Tensor,
        smoothing: float = 0.0,
        errors: Tensor | None = None,
        balance: float = 0.0,
        lineages: Tensor | None = None,
        hierarchy: float = 0.0,
    ) -> None:
        if gamma < 0:
            raise ValueError("gamma cannot be negative")
        super().__init__(counts, smoothing, errors, balance, lineages, hierarchy)
        self._gamma = gamma

    def forward(self, logits: Tensor, classes: Tensor) -> Tensor:
        right = (logits.float() + self.prior).softmax(1).gather(1, classes[:, None])[:, 0]
        # With gamma below 1, the gradient at 0 would be infinite.
        return (1 - right).clamp(min=1e-12) ** self._gamma * super().forward(logits, classes)


class WeightedLoss(ClassLoss):
    """Weighs each class by its count to the ``-power``, which takes the place of a logit adjustment."""

    weights: Tensor

    def __init__(
        self,
        power: float,
        counts: Tensor,
        smoothing: float = 0.0,
        errors: Tensor | None = None,
        lineages: Tensor | None = None,
        hierarchy: float = 0.0,
    ) -> None:
        super().__init__(counts, smoothing, errors, lineages=lineages, hierarchy=hierarchy)
        weights = counts**-power
        # The mean over the training images is 1, so that the same learning rate suits.
        self.register_buffer("weights", weights * counts.sum() / (weights * counts).sum(), persistent=False)
        self.prior_power = 1 - power

    def forward(self, logits: Tensor, classes: Tensor) -> Tensor:
        return self.weights[classes] * super().forward(logits, classes)


def _registry(plain: type, focal: type, weighted: type) -> Registry[nn.Module]:
    variants = {"focal": option(focal, gamma=2.0), "weighted": option(weighted, power=1.0)}
    return Registry("recipe.loss", nn.Module, {"cross_entropy": option(plain), **variants})


LOSS = _registry(ClassLoss, FocalLoss, WeightedLoss)


def build_loss(choice: Choice, counts: Tensor, **recipe: object) -> nn.Module:
    """Instantiate a loss. Any loss may ask for ``counts``; only built-in losses get the recipe's settings."""
    return LOSS.build(choice, counts=counts, **(recipe if LOSS.is_built_in(choice) else {}))


class LabelLoss(nn.Module):
    """Binary cross-entropy, for each image and label.

    Args:
        log_odds: Each label's log odds among the training images.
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
    """Wraps any loss on logits and multi-hot targets, so that it ignores unknown labels.

    A user's loss may reduce to one number, so an unknown label is passed to it as a negative with a very
    low logit. That logit is a constant, and so has no gradient.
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


_LABEL_LOSS = _registry(LabelLoss, FocalLabelLoss, WeightedLabelLoss)


def log_odds(targets: Tensor) -> Tensor:
    """Return each label's log odds where it is known. Half an image added to each count keeps them finite."""
    return (((targets == 1).sum(0) + 0.5) / ((targets == 0).sum(0) + 0.5)).log()


def build_label_loss(choice: Choice, targets: Tensor, smoothing: float = 0.0) -> KnownLabels:
    """Instantiate a multi-label loss. Any loss may ask for ``counts``, each label's number of positives."""
    recipe = {"log_odds": log_odds(targets), "smoothing": smoothing} if LOSS.is_built_in(choice) else {}
    return KnownLabels(_LABEL_LOSS.build(choice, counts=(targets == 1).sum(0).float(), **recipe))


def trial_loss(choice: Choice, classes: int, multilabel: bool) -> tuple[nn.Module, Tensor]:
    """Return a loss for a dry run, and the targets of a tiny batch in which two images are alike."""
    images = torch.tensor([0, 1, 2, 0])
    targets = (images[:, None] + torch.arange(classes)) % 2 if multilabel else images % classes
    return build_label_loss(choice, targets) if multilabel else build_loss(
        choice, torch.ones(classes)
    ), targets


def check_loss(choice: Choice, classes: int, multilabel: bool) -> None:
    """Run the loss forwards and backwards on a tiny batch."""
    loss, targets = trial_loss(choice, classes, multilabel)
    targets, images = targets[:3], 3
    logits = torch.randn(images, classes, generator=torch.Generator().manual_seed(0)).requires_grad_()
    kind = "multi-hot targets" if multilabel else "targets"
    with LOSS.trying(choice, f"on logits of {shape_of(logits)} and {kind} of {shape_of(targets)}"):
        value = loss(logits, targets)
        if not isinstance(value, Tensor) or value.shape not in ((), (images,)):
            raise LOSS.error(
                choice,
                f"returned {shape_of(value)} for {images} images. A loss returns a scalar tensor, "
                "or one value an image.",
            )
        if not value.requires_grad:
            raise LOSS.error(choice, "returned a value without a gradient, so nothing would be learnt.")
        value.mean().backward()
    LOSS.require_tensors(choice, loss)
