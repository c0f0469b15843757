"""Checks every job's hardware, plugins, data and initial weights before the first job starts."""

from collections.abc import Sequence

import numpy as np
import torch

from irmanet.core.files import read_json
from irmanet.core.fingerprints import fingerprint
from irmanet.core.terminal import log
from irmanet.data.dataset import DataSet, ready_to_train
from irmanet.data.unlabelled import list_unlabelled
from irmanet.errors import IrmanetError, first_few
from irmanet.irma import Terms
from irmanet.irma.schemes import positive_class
from irmanet.launch.initial_weights import require_unseen
from irmanet.models.targets import log_unlearnable, targets_of
from irmanet.runs.config import RunConfig
from irmanet.runs.folder import Run
from irmanet.runs.layout import File
from irmanet.runs.run_data import DataReader, Listing, RunData, source_key, summarise
from irmanet.training.extensions import check_extensions, check_monitors

_LEAST_FOR_A_THRESHOLD = 20


class Preflight:
    """Checks jobs, and reads each data set only once for all of them and for their training.

    Args:
        runs_here: False where a cluster runs the jobs, whose hardware is not this machine's.
    """

    def __init__(self, runs_here: bool = True) -> None:
        self.reader = DataReader()
        self._runs_here = runs_here
        self._datasets: dict[str, DataSet] = {}
        self._new: dict[str, RunData] = {}
        self._compared: set[str] = set()

    def check(self, config: RunConfig, run: Run | None = None) -> RunData:
        """Check a new job, or one that has this folder already."""
        if self._runs_here:
            config.trainer.require()
        Terms(config.code_table)
        # A job that goes on from a trained model needs no initial weights.
        has_model = bool(config.continues or (run and run.finished))
        with torch.random.fork_rng(devices=[]):
            if not has_model:
                config.method.check_network()
            if config.method.main_stages:
                stages = config.method.trained_stages(config.trainer)
                ema = bool(config.effective().get("recipe.ema"))
                check_extensions(config.trainer, stages, is_new=not (run or config.continues), ema=ema)
        if not has_model:
            list_unlabelled(config.data)
        data = self.reader.data_of(run, config) if run else self._new_data(config)
        config.method.check(data.dataset, config.trainer, config.trainer.memory if self._runs_here else None)
        _check_labels(config, data)
        _check_trainer(config, data)
        if (network := config.method.network) and not (has_model or run):
            require_unseen(network, data)
        require_same_sources(config, has_model)
        return data

    def follow(self, run: Run, config: RunConfig) -> None:
        """Give new jobs with this config's data the images, labels and split that the run has.

        A tuning's trials stay comparable that way, however a later release reads or splits the data.
        """
        self._new[_data_key(config)] = self.reader.data_of(run, config)

    def log_changes_since(self, like: Run, config: RunConfig) -> None:
        """Warn if a new job uses the data of an earlier run, but that data or its split has changed."""
        before, data = like.config, self._new_data(config)
        places = [
            [one.flat().get(key) for key in ("data.name", "data.root", "data.file")]
            for one in (before, config)
        ]
        if places[0] != places[1] or (key := _data_key(config)) in self._compared:
            return
        self._compared.add(key)
        now, then = summarise(config, data.dataset, data.splits[0]), like.state.data
        same_labels = (before.data, before.scheme) == (config.data, config.scheme)
        stored = read_json(file) if (file := like.path / File.FINGERPRINTS).exists() else {}
        if isinstance(images := stored.get("images"), dict):
            changes = data.changes_since(images, same_labels)
        else:
            changes = "images or labels differ" if now.fingerprint != then.fingerprint else ""
        if not changes and same_labels and before.split == config.split and now.test_set != then.test_set:
            changes = "the test images or their other columns differ"
        if changes:
            log(
                f"The data has changed since {like.path} was trained ({changes}). The new run takes it as it "
                "is now, so the two runs' metrics may not be comparable."
            )

    def _new_data(self, config: RunConfig) -> RunData:
        if (key := _data_key(config)) not in self._new:
            dataset = self._sound(config)
            listing = Listing(encoding=next((record.guessed_encoding for record in dataset.records), None))
            splits = dataset.checked_splits(config.data, config.split, config.scheme)
            self._new[key] = RunData(dataset, config.scheme, splits, listing=listing)
            first, *_ = map(config.training_plan(dataset).classes, splits)
            log_unlearnable(dataset, config.scheme, splits, first)
        return self._new[key]

    def _sound(self, config: RunConfig) -> DataSet:
        if (key := source_key(config)) not in self._datasets:
            self._datasets[key] = ready_to_train(
                self.reader.read(config), config.data, config.method.feature_file
            )
            if config.input:
                config.input.log_lost_detail(self._datasets[key].records)
        return self._datasets[key]


def check_new_job(config: RunConfig) -> None:
    """Refuse augmentation that an earlier release accepted. A run that began with it can still resume."""
    with torch.random.fork_rng(devices=[]):
        config.method.check_augmentation(config.scheme, config.trainer)


def require_same_sources(config: RunConfig, has_model: bool) -> None:
    """Refuse user code or initial weights that changed since the launch: the run would not reproduce."""
    changed = [
        f"{module}, which {key} uses"
        for key, digests in config.code_digests().items()
        for module, digest in digests.items()
        if config.sources.get(module) != digest
    ]
    if (network := config.method.network) and not has_model:
        changed += [
            f"the weights of {key}"
            for key, now in network.weight_digests().items()
            if config.sources.get(key) != now
        ]
    if changed:
        raise IrmanetError(
            f"Changed since the run was launched: {first_few(changed, '; ', limit=3)}. "
            "Undo the change, or train a new run."
        )


def _data_key(config: RunConfig) -> str:
    return fingerprint(source_key(config), config.scheme, config.split)


def _check_labels(config: RunConfig, data: RunData) -> None:
    if config.scheme.is_multilabel and config.prior == "uniform":
        raise IrmanetError(
            "prior=uniform needs one class an image, so leave it out with scheme=multilabel. "
            "Each label's threshold allows for how rare it is."
        )
    classes = config.training_plan(data.dataset).classes(data.splits[0])
    _check_threshold(config, data, classes)
    config.method.check_labels(config.scheme, len(classes))
    with torch.random.fork_rng(devices=[]):
        config.method.check_module(data.dataset, config.scheme, len(classes), config.trainer)


def _check_threshold(config: RunConfig, data: RunData, classes: Sequence[str]) -> None:
    """Refuse an operating point that validation cannot choose, and warn if it has few images to go by."""
    scheme, rule = config.scheme, config.scheme.threshold
    if rule is None or rule[0] in ".0123456789":
        return
    val = np.concatenate([split.val for split in data.splits]) if config.split.refit else data.splits[0].val
    targets = targets_of(data.dataset, scheme, classes, data.splits[0].test)[val]
    if not scheme.is_multilabel:
        finding = positive_class(scheme, classes) or ""
        targets, classes = (targets[targets >= 0, None] == classes.index(finding)), [finding]
    least = dict(zip(classes, np.minimum((targets == 1).sum(0), (targets == 0).sum(0)).tolist(), strict=True))
    advice = "Raise split.validation, or add split.folds=5 split.refit=true."
    if not any(least.values()):
        raise IrmanetError(
            f"scheme.threshold={rule} needs validation images with and without a finding. {advice}"
        )
    if few := [f"{label!r} ({count})" for label, count in least.items() if count < _LEAST_FOR_A_THRESHOLD]:
        log(
            f"scheme.threshold={rule} is uncertain, since validation has few images with or without "
            f"{first_few(few)}. With none, a label keeps its usual threshold. {advice}"
        )


def _check_trainer(config: RunConfig, data: RunData) -> None:
    trainer, first = config.trainer, data.splits[0]
    config.method.check_mirroring(config.scheme, trainer)
    refits = config.split.folds > 1 and config.split.refit
    for key, is_set in {"patience": trainer.patience, "keep": trainer.keep == "best"}.items():
        needs_validation = is_set and not trainer.monitor.startswith("train_")
        if needs_validation and config.uses(f"trainer.{key}") and (not len(first.val) or refits):
            remedy = "Set split.refit=false" if refits else "Raise split.validation"
            raise IrmanetError(f"trainer.{key} needs validation images, and this model has none. {remedy}.")
    stages, validates = config.method.trained_stages(trainer), len(first.val) > 0 and not refits
    check_monitors(trainer, stages, validates, "model.module" in config.code_digests(), config.scheme)
    interval = trainer.flags.get("val_check_interval")
    batches = config.method.batches(min(len(split.train) for split in data.splits), trainer)
    if isinstance(interval, int) and 0 < batches < interval:
        raise IrmanetError(
            f"trainer.val_check_interval={interval} is more than an epoch's {batches} batches."
        )
