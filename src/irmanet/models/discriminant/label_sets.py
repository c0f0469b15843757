"""Several labels from prototypes: each set of labels that occurs in training is a class."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irmanet.models.heads import Head

_MOST_SETS = 512
_DOUBT = 0.3  # How many images a set needs before it trusts them as much as the sum of its labels.


class LabelSetHead(Head):
    """A softmax over label sets. A label's odds are those of the sets with it against the sets without it."""

    def __init__(self, width: int, sets: int, classes: int) -> None:
        super().__init__(multilabel=True)
        self.arguments = {"width": width, "sets": sets, "classes": classes}
        self.layers = nn.Sequential(nn.Linear(width, sets, bias=False), _LabelLogits(sets, classes))

    @classmethod
    def of(cls, weights: Tensor, sets: Tensor) -> "LabelSetHead":
        """With one given row of weights for each of ``sets``: 1, 0, or negative where a label is unknown."""
        head = cls(weights.shape[1], *sets.shape)
        head.load_state_dict({"layers.0.weight": weights, "layers.1.sets": sets})
        return head


class _LabelLogits(nn.Module):
    sets: Tensor

    def __init__(self, sets: int, labels: int) -> None:
        super().__init__()
        self.register_buffer("sets", torch.zeros(sets, labels))

    def forward(self, logits: Tensor) -> Tensor:
        shares = logits.softmax(-1)
        yes, no = ((shares @ (self.sets == value).float()).clamp(min=1e-30).log() for value in (1, 0))
        return yes - no


def set_prototypes(means: Tensor, counts: Tensor, sets: Tensor) -> Tensor:
    """Each set's direction. The mean of a few images moves towards a sum of one vector for each label."""
    counts = counts.float()
    known, weights = (sets >= 0).float(), counts[:, None]
    prevalence = counts @ (sets == 1).float() / (counts @ known).clamp(min=1)
    # Centred, so that an unknown label adds nothing to that label's vector.
    design, overall = known * (sets - prevalence), counts @ means / counts.sum()
    normal = design.T @ (weights * design) + torch.eye(sets.shape[1])
    sums = overall + design @ torch.linalg.solve(normal, (weights * design).T @ (means - overall))
    return F.normalize(sums.lerp(means, weights / (weights + _DOUBT)))


def commonest_sets(sets: Tensor, counts: Tensor) -> Tensor:
    """The commonest sets, and for each label the commonest with it and without it."""
    order = counts.argsort(descending=True, stable=True)
    firsts = [(sets[order] == value).int().argmax(0) for value in (1, 0)]
    return order[torch.cat([torch.arange(min(len(sets), _MOST_SETS)), *firsts]).unique()]
