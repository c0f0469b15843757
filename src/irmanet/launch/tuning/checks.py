"""Keeping a tuning's trials comparable, at its launch and when it is resumed."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from irmanet.core.fingerprints import fingerprint
from irmanet.core.settings import CIRCUMSTANCES, HARDWARE_KEYS, LOCATION_KEYS, READ_REDUCED, sets_key
from irmanet.errors import IrmanetError, first_few
from irmanet.evaluation.metrics import PRECISION_RANKS, annotation_metrics, error_name
from irmanet.evaluation.one_vs_rest import MACRO_MEANS
from irmanet.irma.schemes import positive_class
from irmanet.launch.hydra.composing import Job
from irmanet.launch.hydra.overrides import quoted
from irmanet.launch.hydra.search_space import Sweeper
from irmanet.launch.trust import require_tuning
from irmanet.launch.tuning import checks
from irmanet.launch.tuning.record import Search
from irmanet.runs.config import RunConfig
from irmanet.runs.migration import without_unused_additions
from irmanet.runs.run_data import RunData

_RETRIEVAL = ("accuracy", "map", *(f"precision_at_{rank}" for rank in PRECISION_RANKS))

_PATHS = (*LOCATION_KEYS, "output_root", "code_table")


def validation_of(data: RunData) -> str:
    """Return a fingerprint of the validation images and their labels."""
    records, labels = data.dataset.records, data.dataset.labels(data.scheme)
    folds = [[(records[at].id, labels[at]) for at in split.val if labels[at]] for split in data.splits]
    if not all(folds):
        raise IrmanetError(
            "A search ranks its trials on validation images, and there are none. "
            "Add split.validation=0.1 or split.folds=5."
        )
    return fingerprint(folds)


def require_one_validation(jobs: Sequence[Job], checked: Sequence[RunData]) -> str:
    first, *others = map(validation_of, checked)
    if differing := [job for job, validation in zip(jobs[1:], others, strict=True) if validation != first]:
        keys = min(
            ([k for k, v in job.swept.items() if jobs[0].swept.get(k) != v] for job in differing), key=len
        )
        raise IrmanetError(
            f"{', '.join(keys)} changes the validation images or their labels, so the trials could not be "
            "ranked. Give it one value, and search once for each."
        )
    return first


def choose_metric(sweeper: Sweeper, jobs: Sequence[Job], checked: Sequence[RunData]) -> str:
    """Return the metric that the user named, or else the default. Refuse a metric that any job will lack."""
    metric = sweeper.metric or _usual_metric([job.config for job in jobs])
    for job, data in zip(jobs, checked, strict=True):
        if metric not in (known := _metrics(job.config, data)):
            close = difflib.get_close_matches(metric, known, n=1, cutoff=0)[0]
            raise IrmanetError(
                f"A trial with {job.label} has no {metric} to be ranked by. "
                f"Did you mean hydra.sweeper.metric={close}?"
            )
    if sweeper.direction not in (None, direction := "minimize" if "error" in metric else "maximize"):
        raise IrmanetError(
            f"hydra.sweeper.direction={sweeper.direction} would seek the worst {metric}. "
            f"Leave it out, or say {direction}."
        )
    return metric


def _usual_metric(configs: Sequence[RunConfig]) -> str:
    first = configs[0]
    error = error_name(first.scheme, first.decode == "wildcards")
    # Without the mean over folds, the metric would be that of the luckiest fold.
    prefix = "cv_mean/val/" if first.split.folds > 1 else "val/"
    balanced = "balanced_" if all(config.prior == "uniform" for config in configs) else ""
    return f"{prefix}{balanced}{f'{error}_mean' if error else 'accuracy'}"


def _metrics(config: RunConfig, data: RunData) -> list[str]:
    label = [next(filter(None, data.dataset.labels(config.scheme)))]
    names = [*annotation_metrics(config.scheme, label, label, config.decode == "wildcards")]
    names = ["accuracy", "sample_f1"] if config.scheme.is_multilabel else names
    names = [*(name for name in names if name != "images"), *MACRO_MEANS, "calibration_error"]
    if positive_class(config.scheme, config.training_plan(data.dataset).classes(data.splits[0])):
        names += [f"macro_{name}" for name in MACRO_MEANS]
    coded = any(record.code for record in data.dataset.records)
    retrieval = [f"retrieval_{name}" for name in (*_RETRIEVAL, *["irma_error", "irma_error_mean"] * coded)]
    if config.split.folds == 1:
        return [f"val/{name}" for name in names + retrieval]
    val_names = names if config.split.refit else names + retrieval
    return [*(f"val/{name}" for name in val_names), *(f"cv_mean/val/{name}" for name in names + retrieval)]


def settings_of(job: Job) -> dict[str, Any]:
    """Return the settings that affect a job's result."""
    shaping = without_unused_additions(job.config.effective())
    return {key: value for key, value in shaping.items() if key not in CIRCUMSTANCES}


def reading_as_it_began(search: Search, reference: Mapping[str, Any]) -> Search:
    """Keep reading images at full size if the tuning's trials did, unless its command says otherwise."""
    command = search.command
    is_named = sets_key(command.fixed, READ_REDUCED) or READ_REDUCED in {
        dimension.key for dimension in command.dimensions
    }
    if READ_REDUCED in reference or is_named or not search.corner().config.read_reduced:
        return search
    command = command.model_copy(update={"fixed": [*command.fixed, f"{READ_REDUCED}=false"]})
    return search.model_copy(update={"command": command})


def require_unchanged(search: Search, apart_from: Collection[str] = ()) -> dict[str, Any]:
    """Compose the tuning's reference settings again, and refuse them if configs or user code have changed."""
    now = settings_of(search.corner())
    if changed := differences(search.reference | {key: now.get(key) for key in apart_from}, now):
        raise IrmanetError(
            f"The configs have changed since the search in {search.home} began ({changed}). Put them back, "
            "or start a new search."
        )
    return now


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    changed = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return first_few([f"{key} was {before.get(key)}, not {now.get(key)}" for key in changed], "; ", limit=3)


def sizes(override: Override) -> bool:
    """Whether an override sets the number of trials, in all or in one batch."""
    return override.key_or_group in ("hydra.sweeper.n_trials", "hydra.sweeper.n_jobs")


def reopen_tuning(home: Path, overrides: Sequence[Override], trust: Collection[str]) -> Search | None:
    """Load the folder's tuning, if it has one, with the overrides applied to future trials."""
    if not (search := Search.at(home)):
        return None
    require_tuning(home, search.command.model_dump(mode="json"), trust)
    changes = {o.key_or_group: o for o in overrides if not o.is_hydra_override()}
    searched = {dimension.key for dimension in search.command.dimensions}
    if refused := changes.keys() - ({*HARDWARE_KEYS, *LOCATION_KEYS, *CIRCUMSTANCES} - searched):
        raise IrmanetError(
            f"{min(refused)} cannot change in a search, whose trials must stay comparable. For more trials, "
            "add hydra.sweeper.n_trials=N. To train one of them further, resume its own folder."
        )
    sized = {o.key_or_group.rpartition(".")[2]: o.value() for o in overrides if sizes(o)}
    fixed = [*search.command.fixed, *map(_from_anywhere, changes.values())]
    search = search.model_copy(
        update={
            "sweeper": Sweeper.parse(search.sweeper.model_dump() | sized),
            "command": search.command.model_copy(update={"fixed": fixed}),
            **({"output_root": _path(changes["output_root"])} if "output_root" in changes else {}),
        }
    )
    search = checks.reading_as_it_began(search, search.reference)
    return search.model_copy(update={"reference": checks.require_unchanged(search, changes)})


def _from_anywhere(override: Override) -> str:
    """Make an override's path absolute, since trials are composed in the folder where tuning began."""
    is_path = override.key_or_group in _PATHS and override.value() is not None
    return f"{override.key_or_group}={quoted(str(_path(override)))}" if is_path else str(override.input_line)


def _path(override: Override) -> Path:
    return Path(str(override.value())).expanduser().resolve()
