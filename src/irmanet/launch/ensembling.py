"""``irmanet ensemble``: combine finished models, and score the result on the data that they share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import torch

from irmanet.archive.searching import run_index
from irmanet.core.files import read_csv, write_json
from irmanet.core.terminal import log
from irmanet.data.seen import SeenImages
from irmanet.data.splits import Split
from irmanet.errors import IrmanetError
from irmanet.evaluation.evaluator import Evaluator
from irmanet.irma import Terms
from irmanet.irma.error import Decoding
from irmanet.irma.schemes import positive_class
from irmanet.launch.preflight import Preflight
from irmanet.models.annotator import Annotator
from irmanet.models.annotator.ensemble import Combination, Ensemble
from irmanet.models.annotator.storage import model_folder
from irmanet.models.inference import infer
from irmanet.models.inputs.cache import InputCache
from irmanet.models.retrieval import Index
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import ENSEMBLE_FILE, ENSEMBLE_FORMAT, RunFolder
from irmanet.runs.products import write_model, write_scores, write_seen, write_split
from irmanet.runs.run_data import split_of


@dataclass(frozen=True)
class _Member:
    """A model, with the run that it came from if it is still in it."""

    annotator: Annotator
    folder: Path
    run: RunFolder | None
    fold: int | None = None

    @property
    def name(self) -> str:
        name = self.run.state.name if self.run else "a model"
        return name if self.fold is None else f"{name},fold={self.fold + 1}"


def build_ensemble(
    paths: Sequence[Path],
    out: Path,
    combine: Combination,
    decode: Decoding | None,
    trust: Collection[str] = (),
) -> tuple[dict[str, float], str | None]:
    """Write the ensemble's folder. Return its metrics (empty if it is not scored) and positive class."""
    members = [member for path in paths for member in _members(path, trust)]
    folders = [member.folder for member in members]
    if twice := next((folder for folder in folders if folders.count(folder) > 1), None):
        raise IrmanetError(f"The model in {twice} is named twice, and would count double. Name it once.")
    if len(members) < 2:
        raise IrmanetError("An ensemble needs two models or more: several runs, or one with folds.")
    annotators = [member.annotator for member in members]
    ensemble = Annotator.of_ensemble(Ensemble(annotators, combine, _training_codes(members)))
    decodings = {member.annotator.decode for member in members}
    if combine == "mean" and len(decodings) == 1:
        ensemble.decode = decodings.pop()
    ensemble.choose_decoding(decode)
    log(f"{len(members)} members, combined by their {combine}, with decode={ensemble.decode}.")
    record: dict[str, object] = {
        "format": ENSEMBLE_FORMAT,
        "members": [member.name for member in members],
        "combine": combine,
        "scheme": ensemble.scheme.model_dump(),
        "decode": ensemble.decode,
    }
    metrics: dict[str, float] = {}
    try:
        evaluator, configs = _evaluator(ensemble, members)
    except IrmanetError as reason:
        log(f"The ensemble is not scored, and has no index of training images. {reason}")
    else:
        uniform = all(config.prior == "uniform" for config in configs.values())
        if len(evaluator.split.val):
            evaluator.calibrate(evaluator.held_out(), "uniform" if uniform else None, prior_power=0.0)
        else:
            log("No image was held out from all members, so their own calibration and limits stand.")
        scores, (run, config) = evaluator.scores(), next(iter(configs.items()))
        write_split(out, evaluator.dataset, evaluator.split)
        seen = filter(None, (SeenImages.load(member.path / "index") for member in configs))
        write_seen(out, evaluator.dataset, evaluator.split, (old for new in seen for old in new.inherited))
        write_scores(out, scores, ensemble.scheme, Terms(config.code_table), ensemble.reads_images)
        write_json(out / "metrics.json", metrics := scores.metrics)
        record |= {
            "data": run.state.data.model_dump(),
            "split": config.split.model_dump(),
            "uniform": uniform,
        }
    write_model(out, ensemble)
    write_json(out / ENSEMBLE_FILE, record)
    return metrics, positive_class(ensemble.scheme, ensemble.classes)


def _members(path: Path, trust: Collection[str]) -> list[_Member]:
    """Load the model at a path, or every fold's model if the path is a run with folds."""
    if folds := sorted(RunFolder(path).folds.glob("fold*")) if RunFolder(path).finished else []:
        return [member for fold in folds for member in _members(fold, trust)]
    folder, annotator = model_folder(path).resolve(), Annotator.load(path, "cpu", trust)
    if folder.parent.name == "folds" and (run := RunFolder(folder.parents[1])).exists:
        return [_Member(annotator, folder, run, int(folder.name.removeprefix("fold")) - 1)]
    return [_Member(annotator, folder, run if (run := RunFolder(folder.parent)).exists else None)]


def _training_codes(members: Sequence[_Member]) -> list[str]:
    folders = {member.run.path for member in members if member.run and member.annotator.scheme.axis}
    indexes = [Index.load(index) for folder in folders if (index := run_index(folder))]
    return list({entry.code for index in indexes for entry in index.entries if entry.code})


def _evaluator(
    combined: Annotator, members: Sequence[_Member]
) -> tuple[Evaluator, dict[RunFolder, RunConfig]]:
    """Run every member over the data. An image is held out only if no member was trained on it."""
    runs = [member.run for member in members if member.run]
    if len(runs) < len(members):
        raise IrmanetError("Not every member is in the folder of the run that trained it.")
    preflight, configs = Preflight(), {run: RunConfig.parse(run.config()) for run in runs}
    opened = {run: preflight.data_of(run, config) for run, config in configs.items()}
    dataset = opened[runs[0]].dataset
    ids = [record.id for record in dataset.records]
    if len({run.state.data.test_set for run in opened}) > 1 or any(
        ids != [record.id for record in other.dataset.records] for other in opened.values()
    ):
        raise IrmanetError("The members were trained or tested on different images.")
    device, embeddings, splits = torch.device("cuda" if torch.cuda.is_available() else "cpu"), [], []
    for member, run in zip(members, runs, strict=True):
        rows = InputCache(configs[run].cache_root, opened[run].dataset, device).rows(member.annotator.prepare)
        embeddings.append(infer(member.annotator.embed, rows, device, member.name))
        if member.fold is None:
            splits.append(split_of([row["split"] for row in read_csv(run.path / "split.csv")]))
        else:
            splits.append(opened[run].splits[member.fold])
    train, val = reduce(np.union1d, [member_split.train for member_split in splits]), splits[0].val
    split = Split(train, np.setdiff1d(val, train), splits[0].test)
    assert combined.ensemble
    return Evaluator(combined, dataset, split, combined.ensemble.join(embeddings), device), configs
