"""The parts of an Annotator that combines several models."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from statistics import fmean
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from irmanet.data.readers.decoding import Resolution
from irmanet.errors import IrmanetError
from irmanet.irma import AXES, CODE_COLUMN, Scheme
from irmanet.irma.schemes import DEFAULT_BINS, positive_class
from irmanet.models.annotator.prediction_interval import PredictionInterval
from irmanet.models.annotator.thresholds import Thresholds
from irmanet.models.discriminant.upright import CorrectingEmbedder, embed_upright
from irmanet.models.flags import Limits
from irmanet.models.heads import Calibration, logits_of, sigmoid
from irmanet.models.inference import Traits
from irmanet.models.inputs.prepare import Prepare
from irmanet.models.novelty import Novelty
from irmanet.models.retrieval import Ranking
from irmanet.ops import to_unit

Combination = Literal["mean", "vote"]


class Member(Protocol):
    """The attributes of an Annotator that ensembles and heat maps use."""

    prepare: Prepare
    embed: nn.Module
    head: nn.Module
    calibration: Calibration
    novelty: Novelty
    limits: Limits | None
    thresholds: Thresholds | None
    threshold: float | None
    interval: PredictionInterval | None
    scheme: Scheme
    classes: list[str]
    ranking: Ranking

    @property
    def resolutions(self) -> tuple[Resolution, ...]: ...

    @property
    def reads_images(self) -> bool: ...

    @property
    def input_shape(self) -> tuple[int, ...]: ...

    @property
    def part_traits(self) -> list[Traits]: ...

    def describe(self) -> dict[str, Any]: ...

    def read(self, images: Iterable[Any]) -> Iterable[Any]: ...


class Ensemble:
    """Combines models of one scheme, or joins those of the four axes into whole codes.

    Its input concatenates the members' inputs, and its embedding theirs, each divided by its typical length.

    Args:
        codes: The whole codes that axis models are joined into. Each code gets the product of its axes'
            probabilities, so an impossible combination of four answers gives way to the likeliest real code.
    """

    def __init__(self, members: Sequence[Member], combine: Combination, codes: Sequence[str] = ()) -> None:
        schemes = list(dict.fromkeys(map(_task, members)))
        if len(schemes) == 1:
            classes = schemes[0].in_order({label for member in members for label in member.classes})
            named = {"positive": _named_positive(members, classes), "threshold": _threshold_rule(members)}
            scheme = schemes[0].model_copy(update=named)
        elif {scheme.axis for scheme in schemes} == set(AXES):
            scheme, classes = Scheme(name="irma"), sorted(codes)
            if not classes:
                raise IrmanetError(
                    "Joining axes needs the codes in the runs' indexes. Name the runs' folders."
                )
        else:
            names = ", ".join(map(_name, schemes))
            raise IrmanetError(f"An ensemble needs one scheme, or all four axes. These models have {names}.")
        if len({member.reads_images for member in members}) > 1:
            raise IrmanetError(
                "A model of precomputed features cannot be combined with one that reads images."
            )
        if scheme.is_regression and combine == "vote":
            raise IrmanetError("Numbers cannot be voted on. Combine them by their mean.")
        if scheme.threshold and not scheme.is_multilabel and combine == "vote":
            raise IrmanetError(
                "A vote goes by each model's likelier class, and would ignore scheme.threshold. "
                "Combine these models by their mean."
            )
        self.ranking = members[0].ranking.model_copy(update={"distance": "cosine"})
        self.scheme, self.classes = scheme, classes
        self.resolutions = tuple(sorted({one for member in members for one in member.resolutions}))
        self.readings = tuple(resolution.reduced for resolution in self.resolutions)
        self.novelty = _Novelty(members)
        self.head: nn.Module
        self.thresholds: Thresholds | None = None
        if scheme.is_multilabel:
            self.head = _LabelHead(members, classes, votes=combine == "vote")
            self.thresholds = self.head.thresholds
        else:
            self.head = _Head(members, scheme, classes, combine)
        self.prepare, self.embed = _Inputs(members, self.resolutions), _Embed(members)
        self.members, self._combine = list(members), combine

    @property
    def limits(self) -> Limits | None:
        """The mean of the members' limits, used until the ensemble itself is calibrated."""
        limits = [member.limits for member in self.members if member.limits]
        if not limits:
            return None
        # The ensemble's novelty is in shares of its members' limits.
        shares = [
            dict(one, most_novelty=1.0, usual_novelty=one.usual_novelty / (one.most_novelty or 1.0))
            for one in limits
        ]
        means = {name: fmean(one[name] for one in shares) for name in Limits.model_fields}
        if not all(one.agreement_power for one in limits):
            least = fmean(one.least_probability for one in limits if not one.agreement_power)
            means |= dict.fromkeys(("least_support", "agreement_power", "least_agreement"), 0.0)
            means["least_probability"] = least
        return Limits(**means)

    @property
    def threshold(self) -> float | None:
        """The mean of the members' operating points, used until the ensemble itself is calibrated."""
        chosen = [member.threshold for member in self.members if member.threshold is not None]
        return fmean(chosen) if chosen else None

    @property
    def interval(self) -> PredictionInterval | None:
        """The mean of the members' rules for an interval, likewise."""
        rules = [member.interval.model_dump() for member in self.members if member.interval]
        return (
            PredictionInterval(**{key: fmean(one[key] for one in rules) for key in rules[0]})
            if rules
            else None
        )

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (sum(math.prod(member.input_shape) for member in self.members),)

    def join(self, embeddings: Sequence[Tensor]) -> Tensor:
        """Join the members' embeddings into the ensemble's."""
        return _Joint(self.members).join(embeddings)

    def describe(self) -> dict[str, Any]:
        return {"members": [member.describe() for member in self.members], "combine": self._combine}


def _task(member: Member) -> Scheme:
    """Return a member's scheme without the keys that do not change what its labels are."""
    return member.scheme.model_copy(
        update={"positive": None, "threshold": None, "bins": DEFAULT_BINS, "zoom": False}
    )


def _threshold_rule(members: Sequence[Member]) -> str | None:
    """Return the members' ``scheme.threshold``. Refuse members that were meant for different points."""
    rules = {member.scheme.threshold for member in members}
    findings = {positive_class(one.scheme, one.classes) for one in members if one.scheme.threshold}
    if len(rules) > 1 or len(findings) > 1:
        raise IrmanetError(
            "An ensemble has one operating point, and these models differ in scheme.threshold or in "
            "scheme.positive."
        )
    return rules.pop()


def _named_positive(members: Sequence[Member], classes: Sequence[str]) -> str | None:
    """Return the positive class that the members name, or None if they disagree."""
    named = {positive_class(member.scheme, classes) for member in members if member.scheme.positive}
    return named.pop() if len(named) == 1 else None


def _name(scheme: Scheme) -> str:
    columns = "|".join(scheme.columns) or scheme.column
    kinds = {"multilabel": "the labels in ", "ordinal": "the grades in ", "regression": "the numbers in "}
    return kinds.get(scheme.name, "") + columns if scheme.names_columns else scheme.name


class _Joint(nn.Module):
    """Joins the members' embeddings into the ensemble's embedding, and splits them again."""

    lengths: Tensor

    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__()
        self.widths = [member.novelty.arguments["width"] for member in members]
        self.register_buffer("lengths", torch.stack([member.novelty.length.cpu() for member in members]))

    def join(self, embeddings: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(map(torch.div, embeddings, self.lengths)), dim=1)

    def split(self, embeddings: Tensor) -> list[Tensor]:
        return list(map(torch.mul, embeddings.split(self.widths, 1), self.lengths))


class _Inputs(Prepare):
    """Prepares each member's input from the working copies of its ``resolutions``, and concatenates them."""

    def __init__(self, members: Sequence[Member], resolutions: Sequence[Resolution]) -> None:
        super().__init__()
        self.members = nn.ModuleList(member.prepare for member in members)
        self._copies = [list(map(resolutions.index, member.resolutions)) for member in members]

    def forward(self, images: Sequence[Tensor | Sequence[Tensor]]) -> Tensor:
        pairs = zip(self.members, self._copies, strict=True)
        inputs = [prepare([[image[at] for at in wanted] for image in images]) for prepare, wanted in pairs]
        return torch.cat([to_unit(batch).flatten(1) for batch in inputs], dim=1)


class _Embed(CorrectingEmbedder):
    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__()
        self.members, self.joint = nn.ModuleList(member.embed for member in members), _Joint(members)
        self._shapes = [member.input_shape for member in members]

    def embed_and_correct(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Let each member correct and embed the images. Report the first correction among them."""
        flat = inputs.split(list(map(math.prod, self._shapes)), 1)
        parts = zip(self.members, flat, self._shapes, strict=True)
        results = [embed_upright(embed, rows.unflatten(1, shape)) for embed, rows, shape in parts]
        embeddings, alterations = zip(*results, strict=True)
        return self.joint.join(embeddings), reduce(lambda one, other: one.where(one > 0, other), alterations)


class _Head(nn.Module):
    """Combines the probabilities of the members of each scheme, and multiplies those of different axes."""

    def __init__(
        self, members: Sequence[Member], scheme: Scheme, classes: Sequence[str], combine: Combination
    ) -> None:
        super().__init__()
        self.joint, self._combine = _Joint(members), _vote if combine == "vote" else _mean
        self.members = nn.ModuleList(nn.Sequential(member.head, member.calibration) for member in members)
        self._schemes = list(map(_task, members))
        labels = {
            task: sorted({label for member in members if _task(member) == task for label in member.classes})
            for task in self._schemes
        }
        for number, member in enumerate(members):
            self.register_buffer(f"places{number}", _matches(member.classes, labels[_task(member)]), False)
        for task, known in labels.items():
            seen_as = (
                classes if task.name == scheme.name else [task.label({CODE_COLUMN: code}) for code in classes]
            )
            self.register_buffer(f"fits_{task.name}", _matches(known, seen_as), False)

    def forward(self, embeddings: Tensor) -> Tensor:
        groups: dict[Scheme, list[Tensor]] = {scheme: [] for scheme in self._schemes}
        for number, (head, part) in enumerate(zip(self.members, self.joint.split(embeddings), strict=True)):
            groups[self._schemes[number]].append(head(part) @ self.get_buffer(f"places{number}"))
        by_scheme = [
            self._combine(torch.stack(group)) @ self.get_buffer(f"fits_{scheme.name}")
            for scheme, group in groups.items()
        ]
        return torch.stack([factor.clamp(min=1e-30).log() for factor in by_scheme]).sum(0).softmax(-1)


class _LabelHead(nn.Module):
    """Combines each label's probabilities among the members that know it.

    A vote is the median of the members' logits, each shifted so that the member's threshold falls on the
    mean threshold. The majority thus decides, and in a tie the two members nearest their thresholds do.
    """

    places: Tensor
    knows: Tensor
    shifts: Tensor
    middle: Tensor

    def __init__(self, members: Sequence[Member], classes: Sequence[str], votes: bool) -> None:
        super().__init__()
        self.joint, self._votes = _Joint(members), votes
        # The members are calibrated already, and other thresholds would overrule the majority.
        self.traits = Traits(calibrated=True, sets_thresholds=votes)
        self.members = nn.ModuleList(nn.Sequential(member.head, member.calibration) for member in members)
        places = torch.block_diag(*(_matches(member.classes, classes) for member in members))
        knows = places.sum(0).view(len(members), -1)
        rules = [member.thresholds for member in members if member.thresholds]
        cutoffs = (torch.tensor([value for rule in rules for value in rule.values]) @ places).view_as(knows)
        voters = knows.sum(0).long()
        mean = cutoffs.sum(0) / voters
        self.thresholds = Thresholds(
            values=tuple(mean.tolist()), at_least_one=all(rule.at_least_one for rule in rules)
        )
        self.register_buffer("places", places, False)
        self.register_buffer("knows", knows.bool(), False)
        self.register_buffer("shifts", logits_of(mean) - logits_of(cutoffs), False)
        self.register_buffer("middle", torch.stack([(voters - 1) // 2, voters // 2]), False)

    def forward(self, embeddings: Tensor) -> Tensor:
        parts = [head(part) for head, part in zip(self.members, self.joint.split(embeddings), strict=True)]
        probabilities = (torch.cat(parts, dim=1) @ self.places).unflatten(1, self.knows.shape)
        if not self._votes:
            return probabilities.sum(1) / self.knows.sum(0)
        ranked = (logits_of(probabilities) + self.shifts).where(self.knows, torch.inf).sort(1).values
        return sigmoid(ranked.gather(1, self.middle.expand(ranked.shape[0], -1, -1)).mean(1))


def _mean(probabilities: Tensor) -> Tensor:
    return probabilities.mean(0)


def _vote(probabilities: Tensor) -> Tensor:
    """Reorder the mean probabilities to rank classes by votes. A share of a few votes is no probability."""
    mean = probabilities.mean(0)
    votes = torch.zeros_like(probabilities).scatter(2, probabilities.argmax(2, keepdim=True), 1.0).sum(0)
    order = (votes + mean).argsort(descending=True)  # The mean is below one vote, so it only settles ties.
    return mean.scatter(1, order, mean.sort(descending=True).values)


def _matches(rows: Sequence[str], columns: Sequence[str | None]) -> Tensor:
    return torch.tensor([[float(row == column) for column in columns] for row in rows])


class _Novelty(Novelty):
    """The mean of the members' novelties, each as a share of its limit, and the mean of their agreements."""

    def __init__(self, members: Sequence[Member]) -> None:
        joint = _Joint(members)
        super().__init__(sum(joint.widths), headroom=fmean(member.novelty.headroom for member in members))
        self.length.fill_(len(members) ** 0.5)
        self.members, self.joint = nn.ModuleList(member.novelty for member in members), joint
        self._limits = [member.limits.most_novelty if member.limits else None for member in members]
        self._novelties = [member.novelty for member in members]
        self._heads = [member.head for member in members]  # A list, since the ensemble's head saves them.

    def forward(self, embeddings: Tensor) -> Tensor:
        parts = zip(self.members, self.joint.split(embeddings), self._limits, strict=True)
        shares = [novelty(part) / limit for novelty, part, limit in parts if limit]
        return torch.stack(shares).mean(0) if shares else embeddings.new_zeros(len(embeddings))

    def agreement(self, embeddings: Tensor, probabilities: Tensor) -> Tensor:
        parts = zip(self._novelties, self._heads, self.joint.split(embeddings), strict=True)
        agreements = [
            novelty.agreement(part, head(part)) for novelty, head, part in parts if novelty.has_neighbours
        ]
        return torch.stack(agreements).mean(0) if agreements else super().agreement(embeddings, probabilities)

    @property
    def has_neighbours(self) -> bool:
        return any(novelty.has_neighbours for novelty in self.members)
