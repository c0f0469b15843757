"""Migrates what earlier releases stored: their configs, and runs without a record of their files.

A new config key gets a line here, with the value under which irmanet behaves as it did without the key.
Stored runs and users' own config files then keep working, and a job keeps its fingerprint.
The migrations that need torch are in ``format1``.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

from irmanet.core.settings import flatten
from irmanet.runs.layout import RUN_FILE, TRAINING_FILES, File, Phase, RunState, matching, patterns


@dataclass(frozen=True)
class _Added:
    """An added key's value. A config has the key only if it matches ``only_where`` (a tuple: any item)."""

    value: Any
    only_where: Mapping[str, Any] = field(default_factory=dict)

    def applies_to(self, flat: Mapping[str, Any]) -> bool:
        return all(
            flat.get(key) in (wanted if isinstance(wanted, tuple) else [wanted])
            for key, wanted in self.only_where.items()
        )


_HAS_BACKBONE = {"model.method": ("finetuning", "discriminant")}
_DISCRIMINANT = {"model.method": "discriminant"}
_FIELD_INPUT = {"name": "field", "layers": ["original"], "field": True, "padding": "constant"}
_ADDED = {
    # Format 2
    "data.patient": _Added(None, {"data.name": "table"}),
    "data.image": _Added("image", {"data.name": "table"}),
    "data.root": _Added(None, {"data.name": "table"}),
    "data.split": _Added(None, {"data.name": "table"}),
    "data.code_column": _Added(None, {"data.name": "table"}),
    "split.train_fraction": _Added(1.0),
    "split.balance_on": _Added(None),
    "scheme.whole_cells": _Added(False, {"scheme.name": "column"}),
    "tracking.upload_names": _Added(False),
    "model.backbone": _Added(None, _HAS_BACKBONE),
    "model.init": _Added(None, _HAS_BACKBONE),
    "model.allow_overlap": _Added(False, _HAS_BACKBONE),
    "model.variants": _Added(0, _DISCRIMINANT),
    "model.upright": _Added(False, _DISCRIMINANT),
    "read_reduced": _Added(False),
    "recipe.loss": _Added("cross_entropy"),
    "augment.extra": _Added([]),
    "trainer.patience": _Added(None),
    "trainer.keep": _Added("last"),
    "trainer.accumulate_grad_batches": _Added(1),
    "trainer.overfit_batches": _Added(0),
    # Format 3
    "trainer.num_nodes": _Added(1),
    "input.field": _Added(False),
    "data.unlabelled": _Added(None),
    "data.encoding": _Added(None, {"data.name": "table"}),
    "data.header": _Added(True, {"data.name": "table"}),
    "data.class_folders": _Added(False, {"data.name": "folder"}),
    "data.exclude": _Added(None, {"data.name": "folder"}),
    "data.patient_pattern": _Added(None, {"data.name": ("table", "folder")}),
    "scheme.empty": _Added(None, {"scheme.name": "multilabel"}),
    "scheme.positive": _Added(None, {"scheme.name": "column"}),
    "scheme.threshold": _Added(None, {"scheme.name": ("column", "multilabel")}),
    "scheme.order": _Added(None, {"scheme.name": "ordinal"}),
    "data.group": _Added(None, {"data.name": ("table", "folder")}),
    "model.module": _Added(None, {"model.method": ("finetuning", "autoencoder")}),
    "model.args": _Added({}, _HAS_BACKBONE),
    "recipe.head.lr_scale": _Added(1.0),
    "recipe.layer_decay": _Added(1.0),
    "recipe.freeze": _Added(0),
    "recipe.lora_rank": _Added(0),
    "recipe.ema": _Added(0.0),
    "trainer.monitor": _Added("val_loss"),
    "trainer.monitor_mode": _Added(None),
    "recipe.mixup": _Added(0.0),
    "recipe.cutmix": _Added(0.0),
    "input.working_size": _Added(512),
    "input.bits": _Added(8),
}


def missing_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys that a config lacks because it is older than they are, with their values."""
    flat = dict(flatten(values))
    known = {".".join(parts[:end]) for key in flat for parts in [key.split(".")] for end in range(len(parts))}
    return {
        key: deepcopy(added.value)
        for key, added in _ADDED.items()
        if key not in flat and key not in known and key.rpartition(".")[0] in known and added.applies_to(flat)
    }


def migrated(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a config that has every key which was added since it was written."""
    result = deepcopy(dict(values))
    for key, value in missing_keys(values).items():
        set_key(result, key, value)
    return result


def with_one_pass(values: dict[str, Any]) -> dict[str, Any]:
    """Give a config that has ``model.field`` today's nearest recipe, so that a stopped run can finish.

    ``migrated`` does not, since a report must show what a finished run was trained with.
    """
    if "field" not in values["model"] or values["model"]["method"] != "discriminant":
        return values
    model, given = dict(values["model"]), values.get("input") or {}
    if size := model.pop("field"):
        given = given | _FIELD_INPUT | {"size": min(size, given.get("size") or size)}
        return values | {"model": model | {"upright": bool(model.get("upright"))}, "input": given}
    return values | {"model": model | {"variants": 0, "upright": False}}


def set_key(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in nested dicts."""
    *groups, name = key.split(".")
    reduce(dict.__getitem__, groups, values)[name] = value


def without_unused_additions(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the added keys that still have their migration value, so that old fingerprints still hold."""
    return {key: value for key, value in flat.items() if key not in _ADDED or value != _ADDED[key].value}


_NOT_IN_FORMAT_1 = (
    *(File.HYDRA, File.SPLITS, File.PROBABILITIES, File.PATIENT_GROUPS),
    *(File.CLASS_PAGE, File.LABEL_ERRORS, File.ROC_PR),
)
_NEWER_THAN_THE_RECORD = (
    *(File.ENVIRONMENT, File.BLAND_ALTMAN, File.GROUP_PREDICTIONS, File.GROUPS),
    *(File.OUT_OF_FOLD_TABLE, File.OUT_OF_FOLD),
)
# A run writes these just after it has noted its end.
_LATER_MILLISECONDS: dict[str, int] = {File.TRACEBACK: 2000, File.LOG: 2000}


@dataclass(frozen=True)
class UnrecordedRun:
    """Tells the files of a run without a record from a user's files.

    A file counts as the run's if the run had a use for its name, and it is no newer than the run's end.
    Times are in milliseconds since 1970.
    """

    path: Path
    state: RunState
    has_folds: bool

    def candidates(self) -> list[Path]:
        """List the files with names that the run had a use for."""
        state = self.state
        used = (
            {
                File.FOLD_METRICS: self.has_folds,
                File.SKIPPED: state.data.left_out,
                File.TRACEBACK: state.status != "FINISHED" or not state.ended,
                File.LOG: state.sweep,
            }
            | dict.fromkeys(_NEWER_THAN_THE_RECORD, False)
            | dict.fromkeys(_NOT_IN_FORMAT_1, state.format > 1)
        )
        # Of its results, a run writes these two first.
        if not any((self.path / first).exists() for first in (File.INDEX, File.MODEL)):
            used |= {file: False for file in File if file.phase is Phase.RESULT}
        return matching(self.path, patterns(file for file in File if used.get(file, True)))

    @property
    def lost_its_times(self) -> bool:
        """Whether even the files from its beginning are too new, as in a copy by ``cp -r``."""
        times, noted = [_modified(path) for path in self.candidates()], self.state.ended or self.state.started
        return bool(times and noted and min(times) > noted)

    @property
    def end(self) -> int:
        """When the run ended. If it could not record that, the time of the last file that training wrote."""
        signs_of_life = [*TRAINING_FILES, f"{File.INDEX}/seen.json", RUN_FILE]
        return self.state.ended or max(map(_modified, matching(self.path, signs_of_life)))

    def files(self) -> list[Path]:
        """List the run's files. If their times are lost, list only what resuming reads and deletes."""
        if self.lost_its_times:
            return matching(self.path, TRAINING_FILES)
        end = self.end
        return [path for path in self.candidates() if is_older(path, end)]


def is_older(path: Path, end: int) -> bool:
    """Whether a run that ended at ``end`` can have written this file."""
    return _modified(path) <= end + _LATER_MILLISECONDS.get(path.name, 0)


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns // 1_000_000
