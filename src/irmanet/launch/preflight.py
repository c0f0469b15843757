"""Checks every job's data, weights and hardware before the first job starts."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from irmanet.core.files import read_json, require_format
from irmanet.core.fingerprints import fingerprint
from irmanet.core.signals import stop_request
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet, read_source, require_sound
from irmanet.data.patient_clues import NO_PATIENTS, ask_about_patients
from irmanet.data.patients import NO_COLUMN, UnknownPatientColumnError
from irmanet.data.splits import related_groups
from irmanet.errors import IrmanetError, first_few
from irmanet.evaluation.evaluator import targets_of
from irmanet.irma import Terms
from irmanet.launch.checks import check_against_data, check_parts, require_same_sources
from irmanet.runs import run_data
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import FORMAT, RunFolder
from irmanet.runs.format1 import migrate_stages, recall_format1
from irmanet.runs.run_data import (
    Listing,
    RunData,
    described,
    differences,
    listings,
    recall,
    refuse_differences,
    summarise,
)


class Preflight:
    """Checks jobs, and reads each data set only once for all of them and for their training.

    Args:
        runs_here: False where a cluster runs the jobs, whose hardware is not this machine's.
    """

    def __init__(self, runs_here: bool = True) -> None:
        self._runs_here = runs_here
        self._datasets: dict[str, DataSet] = {}
        self._new: dict[str, RunData] = {}
        self._compared: set[str] = set()

    def check(self, config: RunConfig, run: RunFolder | None = None) -> RunData:
        """Check a new job, or one that has this folder already."""
        if self._runs_here:
            config.trainer.require()
        Terms(config.code_table)
        has_model = bool(config.continues or (run and run.finished))
        check_parts(config, has_model)
        data = self.data_of(run, config) if run else self._new_data(config)
        config.method.check(data.dataset, config.trainer, config.trainer.memory if self._runs_here else None)
        _check_labels(config, data)
        check_against_data(config, data, is_new=not (has_model or run))
        require_same_sources(config, has_model)
        return data

    def data_of(self, run: RunFolder, config: RunConfig) -> RunData:
        """The data that a run began with. Its split was accepted then, and is not judged again."""
        stored, refusals = read_json(run.image_fingerprints), []
        for listing in listings(stored, config.data):
            try:
                return replace(self._recall(run, config, stored, listing), listing=listing)
            except IrmanetError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def follow(self, run: RunFolder, config: RunConfig) -> None:
        """Give new jobs with this config's data the images, labels and split that the run has.

        A tuning's trials stay comparable that way, however a later release reads or splits the data.
        """
        self._new[_data_key(config)] = self.data_of(run, config)

    def tell_of_changes_since(self, like: RunFolder, config: RunConfig) -> None:
        """Warn if a new job uses the data of an earlier run, but that data or its split has changed."""
        before, data = RunConfig.parse(like.config()), self._new_data(config)
        places = [
            [one.flat().get(key) for key in ("data.name", "data.root", "data.file")]
            for one in (before, config)
        ]
        if places[0] != places[1] or (key := _data_key(config)) in self._compared:
            return
        self._compared.add(key)
        now, then = summarise(config, data.dataset, data.splits[0]), like.state.data
        same_labels = (before.data, before.scheme) == (config.data, config.scheme)
        stored = read_json(like.image_fingerprints) if like.image_fingerprints.exists() else {}
        if isinstance(images := stored.get("images"), dict):
            changes = described(differences(images, data, same_labels))
        else:
            changes = "images or labels differ" if now.fingerprint != then.fingerprint else ""
        if not changes and same_labels and before.split == config.split and now.test_set != then.test_set:
            changes = "the test images or their other columns differ"
        if changes:
            log(
                f"The data has changed since {like.path} was trained ({changes}). The new run takes it as it "
                "is now, so the two runs' figures may not be comparable."
            )

    def bring_up_to_date(self, run: RunFolder, config: RunConfig) -> RunData:
        """Like ``data_of``, but also migrate the run if need be. It must be unfinished and locked."""
        data, outdated = self.data_of(run, config), run.state.format < FORMAT
        data.log_new_readings()
        if outdated:
            _tell_of_leaks(data)
            migrate_stages(run, config, len(data.dataset.records))
        if outdated or data.read_differently:
            data.save(run)
            run.update(format=FORMAT)
        return data

    def _new_data(self, config: RunConfig) -> RunData:
        if (key := _data_key(config)) not in self._new:
            dataset = self._sound(config)
            dataset.require_learnable_labels(config.scheme)
            if config.data.finds_patients:
                ask_about_patients(dataset.records, config.scheme)
            listing = Listing(encoding=next((record.guessed_encoding for record in dataset.records), None))
            splits = dataset.splits(config.split, config.scheme)
            self._new[key] = RunData(dataset, config.scheme, splits, listing=listing)
            _check_classes(config, self._new[key])
        return self._new[key]

    def _sound(self, config: RunConfig) -> DataSet:
        if (key := _source_key(config)) not in self._datasets:
            sound = require_sound(self._read(config), config.data.skip_unreadable)
            self._datasets[key] = sound.with_features(config.method.feature_file)
            if left_out := first_few([str(item) for item in sound.left_out], "\n  "):
                log(f"Going on without these images, which skipped.csv records:\n  {left_out}")
            if config.data.name != "demo" and not any(record.patient for record in sound.records):
                log(NO_PATIENTS)
        return self._datasets[key]

    def _recall(self, run: RunFolder, config: RunConfig, stored: dict[str, Any], listing: Listing) -> RunData:
        if listing.encoding:
            config = config.changed({"data.encoding": listing.encoding})
        if not isinstance(images := stored.get("images"), dict):
            return recall_format1(run, stored, self._same_images(run, config, stored, True), config)
        require_format(run.image_fingerprints, stored, run_data.FORMAT)
        return recall(run, images, self._same_images(run, config, images, listing.format2), config.scheme)

    def _same_images(
        self, run: RunFolder, config: RunConfig, names: Collection[str], format2: bool
    ) -> DataSet:
        try:
            readable = self._read(config, format2)
        except UnknownPatientColumnError:  # The folds are stored, so they do not depend on the answer.
            readable = self._read(config.changed({"data.patient": NO_COLUMN}), format2)
        dataset = readable.only(names, "left out when the run began")
        present = {record.id for record in dataset.records}
        extra = [item.record.id for item in dataset.left_out if item.record.id not in names]
        refuse_differences(
            run,
            added=extra if len(extra) > run.state.data.left_out else [],
            removed=[name for name in names if name not in present],
        )
        key = fingerprint(_source_key(config), extra, format2)
        if key not in self._datasets:
            self._datasets[key] = dataset.with_features(config.method.feature_file)
        return self._datasets[key]

    def _read(self, config: RunConfig, format2: bool = False) -> DataSet:
        with_images = config.method.feature_file is None
        key = fingerprint(
            "as read", config.data, with_images, config.cache_root, config.read_reduced, format2
        )
        if key not in self._datasets:
            self._datasets[key] = read_source(
                config.data, config.cache_root, with_images, config.read_reduced, format2
            )
            stop_request.raise_if_stopped()  # An interrupted decoder looks like an unreadable image.
        return self._datasets[key]


def _source_key(config: RunConfig) -> str:
    return fingerprint(config.data, config.method.feature_file, config.cache_root, config.read_reduced)


def _data_key(config: RunConfig) -> str:
    return fingerprint(_source_key(config), config.scheme, config.split)


def _check_labels(config: RunConfig, data: RunData) -> None:
    if config.scheme.is_multilabel and config.prior == "uniform":
        raise IrmanetError(
            "prior=uniform needs one class an image, so leave it out with scheme=multilabel. "
            "Each label's threshold allows for how rare it is."
        )
    classes = config.training_plan(data.dataset).classes(data.splits[0])
    config.method.check_labels(config.scheme, len(classes))


def _check_classes(config: RunConfig, data: RunData) -> None:
    plan, labels = config.training_plan(data.dataset), data.dataset.labels(config.scheme)
    first, *_ = [plan.classes(split) for split in data.splits]
    if config.scheme.is_multilabel:
        _tell_of_unlearnable_labels(data, first)
        return
    known = {None, *first}
    if unseen := sum(labels[at] not in known for at in data.splits[0].test):
        log(f"scheme={config.scheme.name}: {unseen} test images have an untrained class, and count as wrong.")


def _tell_of_unlearnable_labels(data: RunData, classes: list[str]) -> None:
    """Warn of labels with no positive or no negative training image.

    The first fold's validation images count too, since a refitted model and most folds learn from them.
    """
    split, label_sets = data.splits[0], data.dataset.label_sets(data.scheme)
    train = np.union1d(split.train, data.splits[-1].train)
    named = {*data.scheme.columns}.union(*(labels.positive for labels in label_sets if labels))
    learnt = sorted({*classes}.union(*(labels.positive for at in train if (labels := label_sets[at]))))
    if missing := sorted(named - {*learnt}):
        log(f"No training image has these labels, so the model will never give them: {first_few(missing)}.")
    has_negatives = (targets_of(data.dataset, data.scheme, learnt, split.test)[train] == 0).any(0)
    if constant := [label for label, varies in zip(learnt, has_negatives, strict=True) if not varies]:
        log(
            f"No training image is known to lack these labels, so the model will always give them: "
            f"{first_few(constant)}. If an empty cell means no, add scheme.empty=negative."
        )


def _tell_of_leaks(data: RunData) -> None:
    test, groups = set(data.splits[0].test.tolist()), related_groups(data.dataset.records)
    if leaking := sum(len(test.intersection(group)) for group in groups if not test.issuperset(group)):
        log(
            f"The run keeps the split that it had, in which {leaking} test images share a patient or a "
            "picture with training. That flatters its figures; a new run would keep them together."
        )
