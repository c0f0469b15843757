"""Cross-entropy for classes that are few-shot and related."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# A class this much IRMA error further from the true one gets 1/e as much of the smoothing.
_KINSHIP = 0.1


class ClassLoss(nn.Module):
    """Plain cross-entropy, unless it is asked to smooth or to balance.

    Args:
        counts: The number of training images in each class.
        smoothing: The share of each target that is spread over the classes.
        errors: The error of answering the column's class for the row's. Given it, the smoothing
            goes to a class's relatives, from whose images a rare class can then learn.
        balance: How much of the classes' log frequencies is added to the logits in training. The network
            need not learn that part, and so predicts rare classes more readily; 1 takes all to be as common.
    """

    targets: Tensor
    prior: Tensor

    def __init__(
        self, counts: Tensor, smoothing: float = 0.0, errors: Tensor | None = None, balance: float = 0.0
    ) -> None:
        super().__init__()
        exact = torch.eye(len(counts))
        spread = (-(torch.zeros_like(exact) if errors is None else errors) / _KINSHIP).softmax(1)
        self.register_buffer("targets", exact.lerp(spread, smoothing), persistent=False)
        self.register_buffer("prior", balance * counts.log(), persistent=False)

    def forward(self, logits: Tensor, classes: Tensor) -> Tensor:
        return F.cross_entropy(logits + self.prior, self.targets[classes])
