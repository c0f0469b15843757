"""How a stage builds its LightningModule, or the user's subclass of it, and checks that subclass."""

import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from irmanet.core.fingerprints import derive_seed
from irmanet.core.plugins.instantiate import build
from irmanet.core.plugins.registry import Registry, arguments_of, require_plain_state, shape_of
from irmanet.core.plugins.sources import source_digests
from irmanet.core.seeding import seed_generators
from irmanet.core.tensor_files import Tensors
from irmanet.errors import IrmanetError
from irmanet.training.base import (
    StageParts,
    TrainingModule,
    given_twice,
    setting,
    stage_parts,
)
from irmanet.training.datamodule import Batch
from irmanet.training.optimisation import Optimisation

_OWN = "module."  # The prefix of a subclass's weights among a finished run's spare weights.
# A step that counts on one of these hooks cannot be tried without a Trainer.
_PREPARING = (
    *("setup", "configure_model", "on_fit_start", "on_train_start", "on_train_epoch_start"),
    *("on_train_batch_start", "on_before_batch_transfer", "on_after_batch_transfer"),
)


Module = TypeVar("Module", bound=TrainingModule)
MODULE = Registry("model.module", object, nested=(nn.Module,))  # Each stage has its own base class.


class StageModules:
    """Builds the modules of a method's stages, as the subclass that ``model.module`` names where it fits.

    The parts of a stage's module belong to the Annotator, and outlive the stage. The weights that a subclass
    adds go from each of its stages to the next.

    Args:
        choice: The value of ``model.module``.
        spare: The spare weights of a finished run that is trained further.
    """

    def __init__(self, choice: dict[str, Any] | None, seed: int = 0, spare: Tensors | None = None) -> None:
        self._choice, self._seed = choice, seed
        stored = (spare or {}).items()
        self.other_spare = {name: value for name, value in stored if not name.startswith(_OWN)}
        self._stored = {name.removeprefix(_OWN): value for name, value in stored if name.startswith(_OWN)}
        self._last: tuple[TrainingModule, Collection[str]] | None = None

    def replaces(self, base: type[TrainingModule]) -> bool:
        return self._choice is not None and issubclass(MODULE.class_of(self._choice), base)

    def key(self, base: type[TrainingModule]) -> list[object]:
        """Return what the subclass adds to the fingerprint of a stage that trains a ``base``."""
        return [self._choice, source_digests(self._choice)] if self.replaces(base) else []

    def spare(self) -> Tensors:
        """Return the subclass's own weights, to be stored with the run's other spare weights."""
        return {_OWN + name: value for name, value in self._own_weights().items()}

    def _own_weights(self) -> Tensors:
        if self._last is None:
            return self._stored
        module, parts = self._last
        return {name: value for name, value in module.state_dict().items() if name.split(".")[0] not in parts}

    def build(
        self,
        base: type[Module],
        parts: Mapping[str, nn.Module | Tensor | None],
        optimisation: Optimisation,
        **arguments: Any,
    ) -> Module:
        """Build a module around ``parts``, which become its attributes in this order.

        Args:
            arguments: What the constructor of ``base`` would build such parts from. Checkpoints keep them.
        """
        named = {"optimiser": optimisation.optimiser, "schedule": optimisation.schedule}
        arguments |= {"lr": optimisation.lr, "weight_decay": optimisation.weight_decay}
        arguments |= {name: value for name, value in named.items() if isinstance(value, str)}
        if not (self._choice and self.replaces(base)):
            with setting(stage_parts, StageParts(base, parts, optimisation, arguments)):
                return base(**arguments)
        kind, settings = MODULE.class_of(self._choice), inspect.signature(base).parameters
        if taken := [name for name in arguments_of(self._choice) if name in settings]:
            raise IrmanetError(
                f"{MODULE.key}.{taken[0]} is an argument of {base.__name__} itself, which irmanet train sets "
                "from the rest of the config. Change it there, or give your own argument another name."
            )
        # Whatever the subclass leaves to its **kwargs reaches the base class through StageParts.
        takes = inspect.signature(kind).parameters
        passes_on = any(one.kind is one.VAR_KEYWORD for one in takes.values())
        required = [name for name, one in settings.items() if passes_on and one.default is one.empty]
        offered = {name: value for name, value in arguments.items() if name in takes or name in required}
        layouts = {name: _layout(part) for name, part in parts.items()}
        while True:
            seed_generators(derive_seed(self._seed, "module"))
            try:
                with setting(stage_parts, StageParts(kind, parts, optimisation, arguments)):
                    module = build(self._choice, base, MODULE.key, defaults=offered, nested=MODULE.nested)
                break
            except IrmanetError as error:
                if (twice := given_twice(error)) not in offered:
                    raise
                del offered[twice]  # The subclass passes it to the base class itself, beside its **kwargs.
        for name, part in parts.items():
            if getattr(module, name, None) is not part or _layout(part) != layouts[name]:
                raise MODULE.error(
                    self._choice,
                    f"changes self.{name}, which the config chooses and the saved model is built from. "
                    "Keep layers and losses of your own under other names.",
                )
        module.load_state_dict(self._own_weights(), strict=False)
        self._last = module, parts.keys()
        return module

    def require_used(self, bases: Sequence[type[TrainingModule]], hint: str = "") -> None:
        """Refuse a subclass that none of the stages, which train ``bases``, would use."""
        if self._choice and not any(map(self.replaces, bases)):
            names = " or ".join(base.__name__ for base in bases)
            raise MODULE.error(
                self._choice, f"is no subclass of {names}, so this job would not use it.{hint}"
            )

    def check(self, module: TrainingModule, batch: Batch) -> None:
        """Try the user's subclass on a tiny batch, as far as that is possible without a Trainer."""
        choice, kind = self._choice, type(module)
        assert choice is not None
        if not module.automatic_optimization:
            raise MODULE.error(
                choice,
                "turns automatic_optimization off, but batches and resuming follow Lightning's count of "
                "steps. Return the loss from the step, or use a Trainer of your own.",
            )
        MODULE.require_tensors(choice, module)
        task = f"on inputs of {shape_of(batch[0])} and targets of {shape_of(batch[1])}"
        with MODULE.trying(choice, task), _without_trainer(), torch.no_grad():
            if not module.eval().matches_its_parts(batch[0]):
                raise MODULE.error(
                    choice,
                    "computes other outputs than its parts do, and the saved model holds only those. "
                    "Change shared_step instead of forward or embed.",
                )
        base = next(one for one in kind.__mro__ if one.__module__.startswith(f"{__package__}."))
        if any(getattr(kind, hook) is not getattr(base, hook) for hook in _PREPARING):
            return
        with MODULE.trying(choice, task), _without_trainer():
            for training in (False, True):
                step = module.train(training).shared_step(*batch)
                if not (
                    isinstance(step, Mapping)
                    and all(isinstance(one, Tensor | int | float) for one in step.values())
                ):
                    raise MODULE.error(choice, "must return a dict of tensors from shared_step.")
                _require_loss(choice, step.get("loss"), "shared_step")
            loss: Any = module.train().training_step(batch, 0)
            _require_loss(choice, loss.get("loss") if isinstance(loss, Mapping) else loss, "training_step")
            checkpoint: dict[str, Any] = {"state_dict": {}}
            module.on_save_checkpoint(checkpoint)
            require_plain_state(MODULE.key, checkpoint)


def _layout(part: object) -> list[object]:
    if not isinstance(part, nn.Module):
        return []
    return [*map(type, part.modules()), *(weight.shape for weight in part.parameters())]


def _require_loss(choice: dict[str, Any], loss: object, method: str) -> None:
    if not isinstance(loss, Tensor) or loss.ndim:
        found = "no loss" if loss is None else f"a loss of {shape_of(loss)}"
        raise MODULE.error(choice, f"returned {found} from {method}. The loss is a scalar tensor.")
    if not loss.requires_grad:
        raise MODULE.error(choice, f"returned a loss without a gradient from {method}.")


@contextmanager
def _without_trainer() -> Iterator[None]:
    """End a dry run quietly where it needs ``self.trainer``. ``self.log`` only warns."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (RuntimeError, AttributeError) as error:
        if "Trainer" not in str(error) and "trainer" not in str(error):
            raise
