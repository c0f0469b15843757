"""Migrates a config that was written for an earlier release. Every config migration goes through here.

A new key gets a line here, with the value under which irmanet behaves as it did without the key. Stored
runs and users' own config files then keep working, and a job keeps its fingerprint.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from irmanet.core.settings import flatten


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
    "model.field": _Added(None, _DISCRIMINANT),
    "model.variants": _Added(4, _DISCRIMINANT),
    "model.upright": _Added(98, _DISCRIMINANT),
    "read_reduced": _Added(False),
    "recipe.loss": _Added("cross_entropy"),
    "augment.extra": _Added([]),
    "trainer.patience": _Added(None),
    "trainer.keep": _Added("last"),
    "trainer.accumulate_grad_batches": _Added(1),
    "trainer.overfit_batches": _Added(0),
    # Format 3
    "data.encoding": _Added(None, {"data.name": "table"}),
    "data.class_folders": _Added(False, {"data.name": "folder"}),
    "data.exclude": _Added(None, {"data.name": "folder"}),
    "data.patient_pattern": _Added(None, {"data.name": ("table", "folder")}),
    "scheme.empty": _Added(None, {"scheme.name": "multilabel"}),
    "scheme.positive": _Added(None, {"scheme.name": "column"}),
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
    result = deepcopy(dict(values))
    for key, value in missing_keys(values).items():
        *groups, name = key.split(".")
        reduce(dict.__getitem__, groups, result)[name] = value
    return result


def without_unused_additions(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the added keys that still have their migration value, so that old fingerprints still hold."""
    return {key: value for key, value in flat.items() if key not in _ADDED or value != _ADDED[key].value}
