"""One job's settings, checked and typed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, SerializeAsAny, ValidationError, field_validator

from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins.instantiate import TARGET
from irmanet.core.plugins.sources import source_digests
from irmanet.core.settings import CIRCUMSTANCES, Location, Settings, flatten, is_set, within
from irmanet.core.spelling import column_name
from irmanet.data.dataset import DataSet
from irmanet.data.sources import Source, matched
from irmanet.data.splits import SplitSettings
from irmanet.errors import IrmanetError
from irmanet.evaluation.evaluator import Prior
from irmanet.irma import Scheme
from irmanet.irma.error import Decoding
from irmanet.methods import METHODS, Method
from irmanet.methods.training_plan import TrainingPlan
from irmanet.models.inputs.prepare import InputSettings
from irmanet.models.retrieval import Ranking
from irmanet.runs.migration import migrated, set_key, with_one_pass, without_unused_additions
from irmanet.training.settings import Length, TrainerSettings

_METHOD_KEYS = {key for method in METHODS.values() for key in method.model_fields}
_ZOOM_KEYS = ["augment.zoom", "augment.crop", "model.variants"]
_CODE_KEYS = ["model.mirror", "recipe.mirror", "recipe.hierarchy"]
_WITHOUT_TRAINING = ("accelerator", "checkpoint_seconds")  # The trainer's keys that every method has.


class TrackingSettings(Settings):
    experiment: str = Field(min_length=1, max_length=250)
    upload_pictures: bool
    upload_names: bool


class Continuation(Settings):
    """The finished run that a run extends, and how long that finished run trained."""

    run: str
    name: str
    fold: NonNegativeInt
    max_epochs: NonNegativeInt
    max_steps: NonNegativeInt


class RunConfig(Settings):
    """One job's settings. In YAML, the keys of ``method`` stand at the top level.

    Attributes:
        sources: The digests of the user's modules, and of files with initial weights, at the launch.
    """

    data: Source
    scheme: Scheme
    method: SerializeAsAny[Method]
    split: SplitSettings
    read_reduced: bool
    decode: Decoding
    prior: Prior | None
    retrieval: Ranking
    trainer: TrainerSettings
    seed: int
    output_root: Location
    code_table: Location | None
    tracking: TrackingSettings
    continues: Continuation | None = None
    sources: dict[str, str] = Field(default_factory=dict)

    @field_validator("scheme")
    @classmethod
    def _column_as_tables_name_it(cls, scheme: Scheme) -> Scheme:
        return scheme.model_copy(update={"column": column_name(scheme.column)})

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check a resolved config. The groups that its model does not read are dropped."""
        kind = _method_of(values)
        values = with_one_pass(migrated(values))
        if (values.get("data") or {}).get("unlabelled") and not kind.adapts:
            raise IrmanetError(
                "data.unlabelled: only experiment=best and model=discriminant adapt to images."
            )
        if values["model"].get("module") and not kind.main_stages:
            raise IrmanetError(
                "model.module: only fine-tuning and model=autoencoder train a LightningModule."
            )
        if values["model"]["method"] in ("autoencoder", "forest"):
            values["model"].pop("args", None)  # A recipe may set them, and only networks read a recipe.
        try:
            method = kind.model_validate({key: values[key] for key in kind.model_fields if key in values})
            common = {key: value for key, value in values.items() if key not in _METHOD_KEYS}
            config = cls.model_validate({**common, "method": method})
        except ValidationError as error:
            raise IrmanetError(_explain(error, values)) from error
        data, scheme = matched(config.data, config.scheme, config.split.balance_on)
        trainer = config.trainer
        if config.input and config.input.bits > 8 and trainer.precision == "auto":
            trainer = trainer.model_copy(update={"precision": "32-true"})  # bfloat16 has only 8 bits.
        config = config.model_copy(update={"data": data, "scheme": scheme, "trainer": trainer})
        zooming = [key for key in _ZOOM_KEYS if config.flat().get(key)] if scheme.keeps_scale else []
        return config.changed(dict.fromkeys(zooming, 0)) if zooming else config

    def as_dict(self) -> dict[str, Any]:
        values = self.model_dump(
            mode="json", exclude={k for k in ("continues", "sources") if not getattr(self, k)}
        )
        first = {key: values.pop(key) for key in ("data", "scheme")}
        return {**first, **values.pop("method"), **values}

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """This config with other values for some dotted keys."""
        values = self.as_dict()
        for key, value in changes.items():
            set_key(values, key, value)
        return self.parse(values)

    def flat(self) -> dict[str, Any]:
        """Every value by its dotted key."""
        return dict(flatten(self.as_dict()))

    def effective(self) -> dict[str, Any]:
        """The values that have an effect on this job, given the others."""
        unused = list(self.method.unused_keys(self.trainer))
        if not self.method.main_stages:
            used = list(_WITHOUT_TRAINING)
            # A frozen backbone predicts in this precision. `auto` stays out of the job's fingerprint.
            used += ["precision"] if self.method.network and self.trainer.precision != "auto" else []
            unused += [f"trainer.{key}" for key, _ in self.trainer if key not in used]
        unused += ["trainer.limit_train_batches"] if self.trainer.overfit_batches else []
        unused += ["trainer.max_epochs"] if self.trainer.max_steps else []
        unused += ["split.validation"] if self.split.folds > 1 else ["split.refit"]
        unused += ["recipe.balance"] if self.scheme.is_multilabel else []
        if not self.scheme.axes:
            unused += _CODE_KEYS
            unused += [] if self.scheme.is_ordered else ["model.hierarchy", "model.doubt"]
            unused += [] if self.scheme.name == "ordinal" else ["decode"]
        unused += _ZOOM_KEYS if self.scheme.keeps_scale else []
        unused += ["prior"] if self.scheme.is_regression else []
        names_column = self.scheme.names_columns or getattr(self.data, "code_column", None)
        unused += ["split.balance_on", "data.columns", *([] if names_column else ["scheme.column"])]
        unused += ["split.test"] if self.data.name in ("demo", "irma") and self.split.test else []
        return {
            key: value for key, value in self.flat().items() if not any(within(key, name) for name in unused)
        }

    def uses(self, key: str) -> bool:
        """Whether this key, or any below it, has an effect."""
        return is_set(key, self.effective())

    def code_digests(self) -> dict[str, dict[str, str]]:
        """For each key with a user's plugin, the digests of its modules as they are now."""
        found = {
            key.removesuffix(f".{TARGET}"): source_digests({TARGET: value} if key.endswith(TARGET) else value)
            for key, value in self.effective().items()
        }
        return {key: digests for key, digests in found.items() if digests}

    def with_sources(self) -> Self:
        """Return this config with the digests of the user code and initial weights that it names."""
        sources = self.method.network.weight_digests() if self.method.network else {}
        for digests in self.code_digests().values():
            sources |= digests
        return self.model_copy(update={"sources": sources})

    def fingerprint(self) -> str:
        """Hash the settings that affect the result, which identifies the job."""
        shaping = without_unused_additions(self.effective())
        return fingerprint({key: value for key, value in shaping.items() if key not in CIRCUMSTANCES})

    @property
    def cache_root(self) -> Path:
        return self.output_root / "cache"

    @property
    def input(self) -> InputSettings | None:
        """The method's ``input``, unless it takes feature vectors."""
        return getattr(self.method, "input", None)

    @property
    def length(self) -> Length:
        """How long this run trains, beyond the run that it continues."""
        total, done = self.trainer, self.continues
        return Length(
            **total.model_dump(include=Length.model_fields.keys() - {"max_epochs", "max_steps"}),
            max_epochs=max(0, total.max_epochs - (done.max_epochs if done else 0)),
            max_steps=total.max_steps and total.max_steps - (done.max_steps if done else 0),
        )

    def training_plan(self, dataset: DataSet) -> TrainingPlan:
        return TrainingPlan(
            self.method,
            dataset,
            self.scheme,
            self.retrieval,
            self.decode,
            self.prior,
            self.split.refit,
            self.length,
            self.seed,
            self.read_reduced,
        )


def _method_of(values: Mapping[str, Any]) -> type[Method]:
    name = (values.get("model") or {}).get("method")
    if name not in METHODS:
        raise IrmanetError(f"model.method={name} is none of {', '.join(METHODS)}.")
    return METHODS[name]


def unread_groups(values: Mapping[str, Any]) -> set[str]:
    """The top-level keys that only other methods read."""
    return _METHOD_KEYS - set(_method_of(values).model_fields)


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    problem = error.errors()[0]
    # pydantic's path also names the members of unions, which are no keys of the config.
    path, node = [], values
    for step in problem["loc"]:
        if isinstance(node, Mapping) and step in node:
            path.append(str(step))
            node = node[str(step)]
    if problem["type"] == "missing":
        return f"{'.'.join([*path, str(problem['loc'][-1])])} is missing from the config."
    if problem["type"] == "extra_forbidden":
        return f"{'.'.join(path)} is not a setting. `irmanet train --help` lists them."
    return f"{'.'.join(path)}={node}: {problem['msg'].removeprefix('Value error, ')}."
