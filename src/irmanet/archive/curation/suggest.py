"""``irmanet suggest``: choosing the images to label next, and estimating the accuracy so far.

The images are chosen by uncertainty herding (Bae, Oliveira and Sutherland, 2025): each represents many images
that the model is unsure of. Without labels, the model is equally unsure of all images.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from irmanet.archive.curation.archive import Archive, Recipe
from irmanet.archive.curation.features import Classes, folds_of, in_batches, principal_components, sample
from irmanet.archive.curation.labelling import NextSteps, write_labelling_page
from irmanet.archive.curation.worklist import Worklist, images_below, real_name
from irmanet.archive.searching import distinct_endings
from irmanet.core.files import require_suffix
from irmanet.core.outputs import output_file
from irmanet.core.terminal import log, show
from irmanet.errors import IrmanetError
from irmanet.irma import LabelSet

_MOST_COMPARED = 4096  # Images that are compared pairwise: this many, or four for each suggestion.
_CANDIDATES = 0.7  # The share of the compared images that the seed draws as candidates.
_SHARPNESS = 2.0
_COSINE_TO_LOGIT = 20.0
_LEAST_UNCERTAINTY = 0.05

LEAST_LABELS = 40
_MOST_IMAGES, _FOLDS, _RESAMPLES = 2048, 10, 100

_PICTURE_SIDE = 384


def suggest_images(
    path: Path, table: Path | None, recipe: Recipe, *, count: int, seed: int, out: Path, force: bool
) -> None:
    """Write ``table`` and ``count`` more images from below ``path`` to ``out``, and a page of them."""
    require_suffix(out, ".csv")
    page = out.with_suffix(".html")
    worklist = Worklist.read(table, path) if table else Worklist()
    listed = images_below(path, [file for file, _ in worklist.labels])
    with (
        output_file(out, "suggest", force, [table]) as new_table,
        output_file(page, "suggest", force) as new_page,
    ):
        archive = Archive(listed, recipe, [recipe.field_size])
        for item in archive.unreadable:
            log(f"{item.record.path}: {item.reason}.")
        if not (records := archive.records):
            raise IrmanetError(f"None of the files in {path} could be read.")
        labels = {real_name(file): label for file, label in worklist.labels}
        known = {at: labels[record.id] for at, record in enumerate(records) if record.id in labels}
        suggested = suggest(archive.features(recipe.field_size, range(len(records))), known, count, seed)
        chosen = [records[at] for at in suggested.positions]
        files = [record.path for record in chosen]
        worklist.write(new_table, out.parent, files)
        steps = NextSteps(
            path, out, count, seed, recipe.cache_root.parent, len(files), len(records) - len(known)
        )
        cards = zip(
            archive.thumbnails(chosen, _PICTURE_SIDE), distinct_endings(files), suggested.guesses, strict=True
        )
        write_labelling_page(
            new_page, worklist, files, list(cards), suggested.verdict, suggested.counts, steps
        )
    print(suggested.verdict)
    if empty := sum(label is None for label in labels.values()):
        print(f"{empty} earlier rows have no label yet. They stay, and are not suggested again.")
    if files and worklist.patient_heading:
        print(f"Fill in the column '{worklist.patient_heading}' too, or train with data.patient=none.")
    if not steps.next_round:
        print("Every readable image is now in the table.")
    print(f"Wrote {out}, with {len(files)} new images to label. {page} shows them.")
    if files:
        print(f"Type the labels there, and save the table as {steps.table}.")
    if steps.next_round:
        show("To label more images:", steps.next_round)
    show("To train:", steps.training)


def uncertainties(cosines: Tensor) -> Tensor:
    """Return each image's margin uncertainty, from 0 to 1, given its cosines with the known classes."""
    first, second = (_COSINE_TO_LOGIT * cosines).softmax(1).topk(2).values.unbind(1)
    return (1 - (first - second)).clamp(min=_LEAST_UNCERTAINTY)


def choose(features: Tensor, listed: np.ndarray, uncertainty: Tensor, count: int, seed: int) -> list[int]:
    """Positions of up to ``count`` images that are not ``listed``, the most useful first."""
    free = np.setdiff1d(np.arange(len(features)), listed)
    if len(free) <= count:
        return free.tolist()
    embeddings = principal_components(features)
    others = _uncertain_sample(free, uncertainty, max(_MOST_COMPARED, 4 * count), seed)
    candidates = sample(others, max(count, round(_CANDIDATES * len(others))), seed)
    others = sample(others, _MOST_COMPARED, seed)

    def similarity(rows: Tensor) -> Tensor:
        return (_SHARPNESS * (rows @ embeddings[others].T - 1)).exp()

    covered = torch.zeros(len(others))
    if len(listed):
        covered = in_batches(lambda rows: similarity(rows).amax(0, keepdim=True), embeddings[listed]).amax(0)
    similarities, weights = similarity(embeddings[candidates]), uncertainty[others]
    gains = (similarities - covered).clamp(min=0) @ weights
    chosen: list[int] = []
    while len(chosen) < count:
        # Lazy greedy selection: gains only fall, so a gain that is still highest once updated is the best.
        best = int(gains.argmax())
        gains[best] = (similarities[best] - covered).clamp(min=0) @ weights
        if gains[best] >= gains.max():
            chosen.append(int(candidates[best]))
            covered, gains[best] = covered.maximum(similarities[best]), -1
    return chosen


def _uncertain_sample(free: np.ndarray, uncertainty: Tensor, most: int, seed: int) -> np.ndarray:
    """Sample by uncertainty. A uniform sample of a large archive would hold little but common classes."""
    draws = np.random.default_rng(seed).exponential(size=len(free)) / uncertainty[free].numpy()
    return np.sort(free[draws.argsort()[:most]])


class AccuracyEstimate(NamedTuple):
    """An accuracy estimate, with a 90% bootstrap interval."""

    accuracy: float
    low: float
    high: float


def estimate_accuracy(
    labelled: Tensor, classes: Classes, folds: np.ndarray, cosines: Tensor
) -> AccuracyEstimate | None:
    """Estimate the accuracy on the unlabelled images.

    Returns None if too few images have labels, or too few of them share a class with another.
    The labelled images were chosen for being hard, so their accuracy says little. Instead, a logistic
    regression on their out-of-fold margins predicts whether an answer is right, averaged over the archive.

    Args:
        labelled: The labelled images' field features.
        cosines: The unlabelled images' cosines with the prototypes fitted to all labelled images.
    """
    margins, rights = [], []
    for fold in np.unique(folds % _FOLDS):
        in_fold, others = folds % _FOLDS == fold, np.flatnonzero(folds % _FOLDS != fold)
        if len(classes.numbers[others].unique()) > 1:
            classifier, answers = classes.classifier(labelled, others)
            # New classes are sought out, and so are far commoner among the labelled images than in the rest.
            in_fold &= torch.isin(classes.numbers, answers).numpy()
            held_out = in_batches(classifier.cosines, labelled[in_fold])[:, answers]
            margins.append(_margins(held_out))
            rights.append(answers[held_out.argmax(1)] == classes.numbers[in_fold])
    if len(labelled) < LEAST_LABELS or sum(map(len, rights)) < LEAST_LABELS / 2:
        return None
    margin, right = torch.cat(margins).numpy(), torch.cat(rights).numpy()
    rest = (
        _margins(cosines[sample(np.arange(len(cosines)), _MOST_IMAGES)]).numpy() if len(cosines) else margin
    )

    def accuracy(rows: np.ndarray) -> float:
        # Add a half-right image of median margin, so that a few answers, all right, do not promise 100%.
        inputs = np.concatenate([margin[rows], np.median(margin, axis=0, keepdims=True).repeat(2, axis=0)])
        weights = np.append(np.ones(len(rows)), [0.5, 0.5])
        curve = LogisticRegression().fit(inputs, np.append(right[rows], [True, False]), weights)
        return float(curve.predict_proba(rest)[:, 1].mean())

    random = np.random.default_rng(0)
    resampled = [accuracy(random.integers(len(margin), size=len(margin))) for _ in range(_RESAMPLES)]
    return AccuracyEstimate(accuracy(np.arange(len(margin))), *np.quantile(resampled, [0.05, 0.95]).tolist())


def _margins(cosines: Tensor) -> Tensor:
    first, second = cosines.topk(2).values.unbind(1)
    return 20 * (first - second)[:, None]  # At this scale the regression's penalty is mild.


@dataclass(frozen=True)
class Round:
    """The images to label next.

    Attributes:
        guesses: Each image's nearest class so far; None until there are two classes.
        counts: The number of labelled images of each class.
    """

    positions: Sequence[int]
    guesses: Sequence[str | None]
    counts: Mapping[str, int]
    estimate: AccuracyEstimate | None

    @property
    def verdict(self) -> str:
        images, classes = sum(self.counts.values()), len(self.counts)
        labels = f"{images} label{'s' * (images != 1)} of {classes} class{'es' * (classes != 1)}"
        if self.estimate is None:
            return (
                f"With {labels}, irmanet cannot tell yet how accurate a model would be. "
                f"Label at least {LEAST_LABELS} images, with several for most classes, to get an estimate."
            )
        accuracy, low, high = self.estimate
        return (
            f"With {labels}, a cautious estimate is that a model annotates {accuracy:.0%} of the other "
            f"images rightly ({low:.0%} to {high:.0%})."
        )


@torch.no_grad()
def suggest(features: Tensor, listed: Mapping[int, str | None], count: int, seed: int) -> Round:
    """Choose the next images to label. ``listed`` maps the table's images to their labels, if filled in."""
    labelled = sorted(at for at, label in listed.items() if label)
    labels = [listed[at] or "" for at in labelled]
    classes = Classes.of([LabelSet(frozenset([label])) for label in labels], multilabel=False)
    counts = dict(zip(classes.names, classes.numbers.bincount().tolist(), strict=True))
    taken = np.array(sorted(listed), dtype=np.int64)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if len(counts) < 2:
            chosen = choose(features, taken, torch.ones(len(features)), count, seed)
            return Round(chosen, [None] * len(chosen), counts, None)
        classifier, _ = classes.classifier(features[labelled], np.arange(len(labelled)))
        cosines = in_batches(classifier.cosines, features)
        chosen = choose(features, taken, uncertainties(cosines), count, seed)
        folds = folds_of(([at] for at in range(len(labels))), labels, len(labels))
        rest = cosines[np.setdiff1d(np.arange(len(features)), labelled)]
        guesses = [classes.names[int(cosines[at].argmax())] for at in chosen]
        return Round(chosen, guesses, counts, estimate_accuracy(features[labelled], classes, folds, rest))
