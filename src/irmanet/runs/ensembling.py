"""``irmanet ensemble``: combine finished models, and score the result on the data that they share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np

from irmanet.archive.searching import run_index
from irmanet.core.files import write_json
from irmanet.core.hardware import choose_device
from irmanet.core.outputs import output_folder
from irmanet.core.plugins.instantiate import packages_named
from irmanet.core.terminal import log, print_metrics
from irmanet.data.seen import SeenImages
from irmanet.data.splits import Split
from irmanet.errors import IrmanetError
from irmanet.evaluation.evaluator import Evaluator
from irmanet.evaluation.metrics import describe_metrics
from irmanet.irma import Terms
from irmanet.irma.error import Decoding
from irmanet.irma.schemes import positive_class
from irmanet.models.annotator import Annotator
from irmanet.models.annotator.ensemble import Combination, Ensemble
from irmanet.models.annotator.precision import embed_as_predicted
from irmanet.models.annotator.storage import model_folder, read_description
from irmanet.models.bfloat16 import backbones_of
from irmanet.models.inference import infer
from irmanet.models.inputs.cache import InputCache
from irmanet.models.retrieval import Index
from irmanet.runs.evaluation import write_scores
from irmanet.runs.folder import Run
from irmanet.runs.layout import ENSEMBLE_FILE, ENSEMBLE_FORMAT, File
from irmanet.runs.run_data import DataReader, read_splits, write_seen, write_split
from irmanet.runs.serving import write_model


@dataclass(frozen=True)
class _Member:
    """A model, with the run that it came from if it is still in it."""

    annotator: Annotator
    folder: Path
    run: Run | None
    fold: int | None = None

    @property
    def name(self) -> str:
        name = self.run.state.name if self.run else "a model"
        return name if self.fold is None else f"{name},fold={self.fold + 1}"


def build_ensemble(
    paths: Sequence[Path],
    out: Path,
    force: bool,
    combine: Combination,
    decode: Decoding | None,
    trust: Collection[str],
) -> None:
    """Combine the models at ``paths``, write the ensemble into the folder ``out``, and print its metrics."""
    with output_folder(out, "ensemble", force, paths) as folder:
        members = [member for path in paths for member in _members(path, trust)]
        ensemble = _combined(members, combine, decode)
        metrics, scored_on = _score(ensemble, members, folder)
        write_model(folder, ensemble)
        description = {
            "format": ENSEMBLE_FORMAT,
            "members": [member.name for member in members],
            "combine": combine,
            "scheme": ensemble.scheme.model_dump(),
            "decode": ensemble.decode,
        }
        write_json(folder / ENSEMBLE_FILE, description | scored_on)
        if not force:
            _require_same_model(out, folder, trust)
    if metrics:
        print_metrics({name: value for name, value in metrics.items() if name.startswith("test/")})
    if "test/f1" in metrics or "test/specificity" in metrics:
        print(describe_metrics(positive_class(ensemble.scheme, ensemble.classes)))
    print(f"Results: {out}")


def _members(path: Path, trust: Collection[str]) -> list[_Member]:
    """Load the model at a path, or every fold's model if the path is a run with folds."""
    if Run(path).finished and (folds := sorted((path / File.FOLD_MODELS).glob("fold*"))):
        return [member for fold in folds for member in _members(fold, trust)]
    folder, annotator = model_folder(path).resolve(), Annotator.load(path, "cpu", trust)
    if folder.parent.name == File.FOLD_MODELS and (run := Run(folder.parents[1])).exists:
        return [_Member(annotator, folder, run, int(folder.name.removeprefix("fold")) - 1)]
    return [_Member(annotator, folder, run if (run := Run(folder.parent)).exists else None)]


def _combined(members: Sequence[_Member], combine: Combination, decode: Decoding | None) -> Annotator:
    folders = [member.folder for member in members]
    if twice := next((folder for folder in folders if folders.count(folder) > 1), None):
        raise IrmanetError(f"The model in {twice} is named twice, and would count double. Name it once.")
    if len(members) < 2:
        raise IrmanetError("An ensemble needs two models or more: several runs, or one with folds.")
    annotators = [member.annotator for member in members]
    ensemble = Annotator.of_ensemble(Ensemble(annotators, combine, _training_codes(members)))
    precisions = {annotator.allow_bfloat16 for annotator in annotators if backbones_of(annotator)}
    ensemble.allow_bfloat16 = precisions == {True}
    decodings = {member.annotator.decode for member in members}
    if combine == "mean" and len(decodings) == 1:
        ensemble.decode = decodings.pop()
    ensemble.choose_decoding(decode)
    log(f"{len(members)} members, combined by their {combine}, with decode={ensemble.decode}.")
    return ensemble


def _score(
    ensemble: Annotator, members: Sequence[_Member], out: Path
) -> tuple[dict[str, float], dict[str, object]]:
    """Calibrate and score the ensemble if its members share their data, and write the results.

    Returns:
        The metrics, and what ``ensemble.json`` says of that data. Both are empty if it cannot be scored.
    """
    runs = list(dict.fromkeys(member.run for member in members if member.run))
    try:
        evaluator = _evaluator(ensemble, members)
    except IrmanetError as reason:
        log(f"The ensemble is not scored, and has no index of training images. {reason}")
        return {}, {}
    uniform = all(run.config.prior == "uniform" for run in runs)
    if len(evaluator.split.val):
        evaluator.calibrate(evaluator.held_out(), "uniform" if uniform else None, prior_power=0.0)
    else:
        log("No image was held out from all members, so each member keeps its calibration and limits.")
    scores, config = evaluator.scores(), runs[0].config
    write_split(out, evaluator.dataset, evaluator.split)
    seen = filter(None, (SeenImages.load(run.path / File.INDEX) for run in runs))
    write_seen(
        out, config, evaluator.dataset, evaluator.split, (old for new in seen for old in new.inherited)
    )
    write_scores(out, scores, ensemble.scheme, Terms(config.code_table), ensemble.reads_images)
    write_json(out / File.METRICS, scores.metrics)
    data = runs[0].state.data.model_dump()
    return scores.metrics, {"data": data, "split": config.split.model_dump(), "uniform": uniform}


def _training_codes(members: Sequence[_Member]) -> list[str]:
    folders = {member.run.path for member in members if member.run and member.annotator.scheme.axis}
    indexes = [Index.load(index) for folder in folders if (index := run_index(folder))]
    return list({entry.code for index in indexes for entry in index.entries if entry.code})


def _evaluator(combined: Annotator, members: Sequence[_Member]) -> Evaluator:
    """Run every member over the data. An image is held out only if no member was trained on it."""
    runs = [member.run for member in members if member.run]
    if len(runs) < len(members):
        raise IrmanetError("Not every member is in the folder of the run that trained it.")
    reader = DataReader()
    opened = {run: reader.data_of(run, run.config) for run in dict.fromkeys(runs)}
    dataset = opened[runs[0]].dataset
    ids = [record.id for record in dataset.records]
    if len({run.state.data.test_set for run in opened}) > 1 or any(
        ids != [record.id for record in other.dataset.records] for other in opened.values()
    ):
        raise IrmanetError("The members were trained or tested on different images.")
    device, embeddings, splits = choose_device(), [], []
    for member, run in zip(members, runs, strict=True):
        cache = InputCache(run.config.cache_root, opened[run].dataset, device)
        rows = cache.rows(member.annotator.prepare)
        embeddings.append(infer(member.annotator.embed, rows, device, member.name))
        if member.fold is None:
            splits += read_splits(run.path / File.SPLIT)
        else:
            splits.append(opened[run].splits[member.fold])
        if combined.may_use_bfloat16 and member.annotator.allow_bfloat16 and len(test := splits[0].test):
            embeddings[-1][test] = embed_as_predicted(member.annotator, cache, test, device)
    train, val = reduce(np.union1d, [member_split.train for member_split in splits]), splits[0].val
    split = Split(train, np.setdiff1d(val, train), splits[0].test)
    assert combined.ensemble
    return Evaluator(combined, dataset, split, combined.ensemble.join(embeddings), device)


def _require_same_model(out: Path, new: Path, trust: Collection[str]) -> None:
    """Refuse to replace a different ensemble: its indexes, which can be anywhere, would stop working."""
    try:
        untrusted = packages_named(read_description(model_folder(out))) - set(trust)
        earlier = None if untrusted else Annotator.load(out, "cpu", trust).fingerprint()
    except (IrmanetError, FileNotFoundError):
        return
    if earlier != Annotator.load(new, "cpu", trust).fingerprint():
        raise IrmanetError(
            f"{out} holds another ensemble, and indexes built with it would not work with the new ensemble. "
            "Name another folder, or add --force to replace it."
        )
