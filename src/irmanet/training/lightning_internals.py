"""All that depends on details which Lightning does not promise to keep. Read it after an upgrade.

These are the state of its loops and of ``self.log``, the order of its hooks, its signal handler, what
``WeightAveraging`` saves, and the wording of its messages. The other modules use only its public interface.
"""

import logging
import re
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, WeightAveraging
from pytorch_lightning.utilities import move_data_to_device
from torchmetrics import Metric

from irmanet.core.signals import stop_request

_AVERAGING_STATE = "averaging_state"
_WARNINGS = (
    # The data module goes on with the very next batch.
    r"You're resuming from a checkpoint that ended before the epoch ended",
    # A resumed stage finds the files of its own ModelCheckpoint.
    r"Checkpoint directory .* exists and is not empty",
    # The user chose trainer.accelerator=cpu.
    r"GPU available but not used",
    # Jobs get to Slurm through the launcher, and each starts its own processes.
    r"The `srun` command is available on your system but is not used",
    # Raised by how Lightning calls torch, which no user can change.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)
_LOG_LINES = (
    # Every stage would repeat the hardware and the precision, which are the run's settings.
    r"[GT]PU available: ",
    r"LOCAL_RANK: \d+ - CUDA_VISIBLE_DEVICES",
    r"Using \w+ Automatic Mixed Precision",
    r"Initializing distributed: ",
    r"-+\ndistributed_backend=",
    # Advice on arguments and calls that only irmanet controls.
    r"`Trainer\(\w+=1(\.0)?\)` was configured",
    r"You are using a CUDA device .* that has Tensor Cores",
    # Advertisements for Lightning's cloud.
    r".{0,2}Tip: For seamless cloud",
    # The progress shows where a stage starts and ends.
    r"Restoring states from the checkpoint path",
    r"Restored all states from the checkpoint",
    r"`Trainer\.fit` stopped: `max_steps=\d+` reached",
)
# A logger's filter does not see the records of its children, so each is named.
_LOGGERS = (
    "lightning_fabric.utilities.distributed",
    "lightning_fabric.utilities.rank_zero",
    "pytorch_lightning.accelerators.cuda",
    "pytorch_lightning.utilities.rank_zero",
)


def silence_known_messages() -> None:
    """Hide those of Lightning's warnings and log lines that are of no use to irmanet's users."""
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message, module="pytorch_lightning|lightning_fabric")
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_is_unknown)


def _is_unknown(record: logging.LogRecord) -> bool:
    return not any(re.match(line, record.getMessage()) for line in _LOG_LINES)


def has_finished(trainer: Trainer) -> bool:
    """Whether the epoch that has just ended was the last."""
    return trainer.fit_loop.done


def validates_after(trainer: Trainer, batch_idx: int) -> bool:
    """Whether Lightning validates after this training batch."""
    in_epoch = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
    return trainer.enable_validation and in_epoch and (batch_idx + 1) % (trainer.val_check_batch or 1) == 0


def unscaled(trainer: Trainer, optimiser: torch.optim.Optimizer, value: torch.Tensor) -> torch.Tensor:
    """Take float16's loss scale out of a value that was computed from gradients just before a step.

    Lightning has unscaled the gradients by then, unless the optimiser is fused and does that itself.
    """
    if trainer.scaler is not None and getattr(optimiser, "_step_supports_amp_scaling", False):
        return value / trainer.scaler.scale(torch.ones_like(value))  # get_scale would wait for the GPU.
    return value


def holds_average(checkpoint: dict[str, Any]) -> bool:
    """Whether a ``WeightAveraging`` callback has written to the checkpoint."""
    return _AVERAGING_STATE in checkpoint


def after_module(module: LightningModule, hook: str, action: Callable[[], None]) -> None:
    """From a callback's hook, do something after the module's hook of that name, which comes later."""

    def hook_and_action(*arguments: Any) -> None:
        delattr(module, hook)
        getattr(module, hook)(*arguments)
        action()

    if getattr(type(module), hook) is getattr(LightningModule, hook):
        action()
    else:
        setattr(module, hook, hook_and_action)


def logged_on_step(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return the current loop's latest values with ``on_step``. Each ``self.log`` makes a new tensor."""
    return {
        result.meta.forked_name(on_step=True): result._forward_cache
        for _, result in (trainer._results.valid_items() if trainer._results else ())
        if result.meta.on_step and result.meta.logger and isinstance(result._forward_cache, torch.Tensor)
    }


def logged_on_epoch(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return the values of the epoch or validation that is ending. ``callback_metrics`` keeps older ones."""
    if not trainer._results:
        return {}
    metrics = trainer._results.metrics(on_step=False)
    for_loggers = metrics["log"]
    return {
        name: value
        for name, value in metrics["callback"].items()
        if name in for_loggers or f"{name}_epoch" in for_loggers
    }


def logged_names(trainer: Trainer) -> set[str]:
    """Return the names in ``callback_metrics`` that the epoch or validation under way has logged."""
    metas = [result.meta for _, result in (trainer._results.valid_items() if trainer._results else ())]
    return {name for meta in metas for name in (meta.name, meta.forked_name(True), meta.forked_name(False))}


def of_each_process(trainer: Trainer, state: Any) -> list[Any]:
    """Gather a state from all processes for a checkpoint, since only the first process writes that."""
    states = [state] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(states, state)
    return states


def of_this_process(trainer: Trainer, states: list[Any]) -> Any:
    """Pick from what ``of_each_process`` gathered. A run may resume with more processes than it had."""
    return states[trainer.global_rank % len(states)]


class LateCallback(Checkpoint):
    """A callback that sees an epoch's metrics. Lightning calls a plain one before the module logs them."""


class _LoggedSoFar:
    """What one process has logged in the epoch under way, which Lightning leaves out of a checkpoint."""

    def __init__(self) -> None:
        self._loaded: dict[str, Any] = {}
        self._earlier: dict[str, dict[str, Any]] = {}

    def state(self, trainer: Trainer, in_epoch: bool) -> dict[str, Any]:
        self.merge(trainer)
        sums, metrics = dict(self._earlier), {}
        if in_epoch:
            for key, result in _training_results(trainer).items():
                if result.is_tensor and result.meta.on_epoch and not result.has_reset:
                    meta = result.meta
                    sums[key] = {
                        "names": [meta.name, meta.forked_name(on_step=False)],
                        "value": result.value,
                        "count": result.cumulated_batch_size if meta.is_mean_reduction else 1,
                        "reduce_fx": meta.reduce_fx.__name__,
                        "sync_dist": meta.sync.should and not meta.sync.rank_zero_only,
                        "logger": meta.logger,
                    }
            # Lightning resets validation's metrics only after a checkpoint at its end.
            validated = {
                id(result.value) for result in trainer.fit_loop.epoch_loop.val_loop._results.values()
            }
            for name, metric in trainer.lightning_module.named_modules():
                if isinstance(metric, Metric) and metric.update_called and id(metric) not in validated:
                    metrics[name] = {**metric.metric_state, "_update_count": metric.update_count}
        latest = {name: value for name, value in trainer.callback_metrics.items() if torch.is_tensor(value)}
        return move_data_to_device({"sums": sums, "metrics": metrics, "latest": latest}, "cpu")

    def load(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def restore(self, trainer: Trainer) -> None:
        """Restore the loaded state, once the module is on its device."""
        if state := move_data_to_device(self._loaded, trainer.strategy.root_device):
            self._earlier = state["sums"]
            trainer.callback_metrics.update(state["latest"])
            for name, values in state["metrics"].items():
                vars(trainer.lightning_module.get_submodule(name)).update(values)

    def merge(self, trainer: Trainer) -> None:
        """Add the sums from before the stop to those that have begun again. Lightning clears these first."""
        if self._loaded:  # The stage's start was logged before the stop, too.
            self._loaded = {}
            _training_results(trainer).reset(fx="on_train_start")
        for key in list(self._earlier):
            if (result := _training_results(trainer).get(key)) is not None and not result.has_reset:
                earlier, meta = self._earlier.pop(key), result.meta
                extreme = meta.is_max_reduction or meta.is_min_reduction
                result.value = (meta.reduce_fx if extreme else torch.add)(earlier["value"], result.value)
                if meta.is_mean_reduction:
                    result.cumulated_batch_size = result.cumulated_batch_size + earlier["count"]
                result._computed = None

    def end_epoch(self, trainer: Trainer) -> None:
        """Log again what this epoch logged only before the stop."""
        self.merge(trainer)
        for earlier in self._earlier.values():
            options = {name: earlier[name] for name in ("reduce_fx", "sync_dist", "logger")}
            for name in dict.fromkeys(earlier["names"]):
                value, reduce = earlier["value"] / earlier["count"], trainer.strategy.reduce
                _training_results(trainer).log("resumed", name, value, sync_dist_fn=reduce, **options)
        self._earlier = {}


def _training_results(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop._results


class ExactResuming(Callback):
    """Keeps Lightning from stopping without a checkpoint, and from repeating or forgetting work on resume.

    It must be the first callback.
    """

    def __init__(self) -> None:
        self._logged, self._in_epoch = _LoggedSoFar(), False

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._in_epoch = True
        self._logged.merge(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_epoch = False
        self._logged.end_epoch(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged.restore(trainer)
        # Lightning has just installed a signal handler that stops without saving.
        if trainer.world_size > 1:
            stop_request.defer_for_good()
        else:
            stop_request.listen()

    def on_save_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["should_stop"] = trainer.should_stop  # A stop can be waiting for min_epochs.
        checkpoint["logged"] = of_each_process(trainer, self._logged.state(trainer, self._in_epoch))

    def on_load_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        trainer.should_stop = checkpoint.get("should_stop", False)
        self._logged.load(of_this_process(trainer, checkpoint.get("logged", [{}])))
        loop = checkpoint["loops"]["fit_loop"]
        epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
        # Unless a finished epoch is marked as completed, Lightning repeats its on_train_epoch_end.
        if epochs["total"]["processed"] > epochs["total"]["completed"]:
            for count in epochs.values():
                count["completed"] = count["processed"]
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


class RestoreUnaveraged(Callback):
    """Restores the tensors that ``averaging``, an earlier callback, should not have replaced.

    - All tensors before the average's first update, when it still holds the untrained weights.
    - Integer buffers. torch averages and truncates them, so one of Swin's indices can go from 5 to 4.
    - Non-persistent buffers, which a saved model does not store and so has unaveraged.
    """

    def __init__(self, averaging: WeightAveraging) -> None:
        self._averaging = averaging
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._copy(trainer, pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._copy(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore()

    def _copy(self, trainer: Trainer, module: LightningModule) -> None:
        saved: dict[str, Any] = {"state_dict": {}}
        self._averaging.on_save_checkpoint(trainer, module, saved)  # The only public way to n_averaged.
        averaged = module.state_dict().keys() if saved[_AVERAGING_STATE]["n_averaged"] else ()
        self._copies = [
            (tensor.detach(), tensor.detach().clone())
            for name, tensor in chain(module.named_parameters(), module.named_buffers())
            if name not in averaged or not tensor.is_floating_point()
        ]

    def _restore(self) -> None:
        for tensor, copy in self._copies:
            tensor.copy_(copy)
        self._copies = []
