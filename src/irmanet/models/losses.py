"""Cross-entropy for classes that are few-shot and related."""

import torch
from torch import Tensor, nn

# A class this much IRMA error further from the true one gets 1/e as much of the smoothing.
_KINSHIP = 0.1


class ClassLoss(nn.Module):
    """Plain cross-entropy, unless it is asked to smooth, to balance or to mind the hierarchy.

    Args:
        counts: The number of training images in each class.
        smoothing: The share of each target that is spread over the classes.
        errors: The error of answering the column's class for the row's. Given it, the smoothing
            goes to a class's relatives, from whose images a rare class can then learn.
        balance: How much of the classes' log frequencies is added to the logits in training. The network
            need not learn that part, and so predicts rare classes more readily; 1 takes all to be as common.
        lineages: ``(levels, classes)``, the node that each class has at each level of each axis.
        hierarchy: The weight of the mean cross-entropy over those levels, where a node's probability
            is the sum of its classes'. One network so learns the whole code and every axis, consistently.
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
