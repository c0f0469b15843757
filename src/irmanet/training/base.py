"""The base of the LightningModules: their steps, curves, optimiser and checkpoints."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any, Literal, Self

import numpy as np
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from irmanet.core.tensor_files import Tensors
from irmanet.errors import IrmanetError
from irmanet.ops import true_float32
from irmanet.training.datamodule import Batch, RadiographDataModule
from irmanet.training.lightning_internals import of_each_process, of_this_process
from irmanet.training.optimisation import OPTIMISER, ORDINARY, SCHEDULE, Constant, Optimisation, Special

SplitName = Literal["train", "val", "test"]

_CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")


@dataclass(frozen=True)
class StageParts:
    """What a stage hands to the constructor of ``kind``, past any subclass's signature."""

    kind: type
    parts: Mapping[str, nn.Module | Tensor | None]
    optimisation: Optimisation
    arguments: dict[str, Any]


stage_parts: ContextVar[StageParts | None] = ContextVar("given", default=None)
_restoring = ContextVar("restoring", default=False)


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class TrainingModule(LightningModule):
    """The base of ``Classifier``, ``Autoencoder`` and ``MLPHead``: their steps, curves and optimiser.

    Override ``shared_step`` to change what is optimised, and ``configure_metrics`` to add torchmetrics. The
    arguments of a subclass's constructor are saved in checkpoints without a call of its own.

    Args:
        lr: The highest learning rate.
        weight_decay: For all weights but biases and normalisation layers.
        optimiser: ``adamw``, ``sgd`` or ``rmsprop``.
        schedule: ``one_cycle``, ``cosine``, ``exponential`` or ``constant``. It spans the Trainer's
            ``max_epochs`` or ``max_steps``. Without an end to training, the rate is constant.

    Attributes:
        stage: The name of the stage in ``irmanet train``, and empty under any other Trainer.
        train_metrics: The result of ``configure_metrics("train")``. So are ``val_metrics`` and
            ``test_metrics`` for their splits.
    """

    def __init__(self, lr: float, weight_decay: float, optimiser: str, schedule: str) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.stage = ""
        self.compile_mode: str | None = None
        self._compiled: Callable[..., Tensors] | None = None
        self._without_gradient: list[nn.Parameter] = []
        # A list here collects the predictions and targets of each validation batch.
        self.validated: list[Batch] | None = None
        # Lightning's epoch means would forget the steps before a kill.
        self._sums: dict[str, Any] = {}
        given = stage_parts.get()
        self._in_stage = given is not None and given.kind is type(self)
        self._stage_arguments = given.arguments if given and self._in_stage else {}
        if given and self._in_stage:
            stage_parts.set(None)  # A subclass may build a second module, such as a teacher.
            self.optimisation = given.optimisation
            self.save_hyperparameters(given.arguments)
            for name, part in given.parts.items():
                if isinstance(part, Tensor):
                    self.register_buffer(name, part, persistent=False)
                else:
                    setattr(self, name, part)
        else:
            require_option("optimiser", optimiser, OPTIMISER.options)
            require_option("schedule", schedule, SCHEDULE.options)
            self.optimisation = Optimisation(lr, 0, weight_decay, optimiser, schedule)

    def _argument(self, name: str, received: Any) -> Any:
        """Return a constructor's argument. In a stage, the config overrides what a subclass passed on."""
        return self._stage_arguments.get(name, received)

    @property
    def _own_data(self) -> RadiographDataModule | None:
        """The DataModule of a user's own Trainer, if it is irmanet's."""
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, RadiographDataModule) and data.scheme and not self._in_stage else None

    def _add_metrics(self) -> None:
        # Compute groups would compare the metrics' states on the host.
        self.train_metrics, self.val_metrics, self.test_metrics = (
            MetricCollection(dict(self.configure_metrics(split)), prefix=f"{split}_", compute_groups=False)
            for split in ("train", "val", "test")
        )

    @property
    def lr(self) -> float:
        """The highest learning rate. Lightning's ``Tuner`` can set it."""
        return self.optimisation.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self.optimisation = replace(self.optimisation, lr=lr)

    def shared_step(self, inputs: Tensor, targets: Tensor) -> Tensors:
        """Compute one batch, in training, validation and testing alike. ``self.training`` tells which.

        Returns:
            ``loss``, the scalar to minimise, and any other tensors. Each scalar is averaged over the epoch
            and logged as ``train_NAME``, ``val_NAME`` or ``test_NAME``.
        """
        raise NotImplementedError

    def configure_metrics(self, split: SplitName) -> dict[str, Metric]:
        """Return new torchmetrics by name, which are logged once an epoch as ``SPLIT_NAME``.

        The base class's constructor calls this, so read a subclass's arguments from ``self.hparams``. Give a
        training metric ``validate_args=False``, or each step waits for the GPU.
        """
        return {}

    def _compared(self, step: Tensors, inputs: Tensor, targets: Tensor) -> Batch | None:
        """Return the predictions and targets that the metrics take, unless a subclass's step lacks them."""
        raise NotImplementedError

    def matches_its_parts(self, inputs: Tensor) -> bool:
        """Whether the module computes what a saved model would, which holds none of a subclass's code."""
        raise NotImplementedError

    def loss_and_guess(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch's mean loss and that of guessing, by a standard loss: a user's has any scale."""
        raise NotImplementedError

    def configure_optimizers(self) -> Any:
        """Build the optimiser, and a schedule that is stepped with it."""
        trainer, optimisation = self.trainer, self.optimisation
        if not self._in_stage:
            steps = trainer.estimated_stepping_batches
            if 0 < steps < math.inf:
                two_epochs = min(steps, 2 * trainer.num_training_batches / trainer.accumulate_grad_batches)
                optimisation = replace(optimisation, steps=int(steps), decay_every=math.ceil(two_epochs))
            else:
                optimisation = replace(optimisation, schedule="constant")
        # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
        fused = not trainer.gradient_clip_val
        optimiser = optimisation.build(self.parameters(), fused, self._special_parameters())
        schedule = {"scheduler": optimisation.scheduler(optimiser), "interval": "step"}
        return {"optimizer": optimiser, "lr_scheduler": schedule}

    def _special_parameters(self) -> Special:
        """Return the parameters that have a rate of their own, or no weight decay."""
        return ORDINARY

    def on_train_start(self) -> None:
        if isinstance(schedule := self.lr_schedulers(), Constant):
            schedule.go_to(self.global_step)
        # A Trainer that was given only the DataModule's loaders has not shown the DataModule to `setup`.
        data = getattr(self.trainer.train_dataloader, "datamodule", None)
        if isinstance(data, RadiographDataModule) and data.scheme and not self._in_stage:
            self._fit_scale(data, "fit")

    def _fit_scale(self, data: RadiographDataModule | None, stage: str) -> None:
        """Fit the standardising of the inputs, if the module has one that is not fitted yet."""

    def on_train_end(self) -> None:
        self._compiled = None
        if self._in_stage:
            # Lightning's reference cycles would keep gradients and optimiser state alive in later stages.
            self.zero_grad()
            self.trainer.optimizers[0].state.clear()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Run ``shared_step``, add its results to the epoch's curves, and return its loss."""
        inputs, targets = pair(batch)
        if self.compile_mode and self._compiled is None:
            # Only the step is compiled, so the modules stay plain. Batches come in at most two sizes.
            self._compiled = torch.compile(self._detached_step, mode=self.compile_mode, dynamic=False)
        step, count = (self._compiled or self._detached_step)(inputs, targets), len(inputs)
        for name, value in _scalars(step).items():
            self._sums[name] = self._sums.get(name, 0.0) + value.detach().float() * count
        self._sums["images"] = self._sums.get("images", 0) + count
        self._update(self.train_metrics, step, inputs, targets)
        return step["loss"]

    def _tensor_step(self, inputs: Tensor, targets: Tensor) -> Tensors:
        """Run ``shared_step``, and turn any plain numbers among its results into tensors."""
        step = self.shared_step(inputs, targets)
        if "images" in step and not getattr(step["images"], "ndim", 0):
            raise IrmanetError("shared_step returns a scalar named images, which is taken. Rename it.")
        return {
            name: value if isinstance(value, Tensor) else inputs.new_full((), value, dtype=torch.float32)
            for name, value in step.items()
        }

    def _detached_step(self, inputs: Tensor, targets: Tensor) -> Tensors:
        """A compiled backward pass would otherwise take a gradient of zeros for every other output."""
        step = self._tensor_step(inputs, targets)
        return {name: value if name == "loss" else value.detach() for name, value in step.items()}

    def on_before_backward(self, loss: Tensor) -> None:
        if self.compile_mode in _CUDA_GRAPH_MODES and self.trainer.accumulate_grad_batches > 1:
            self._without_gradient = [weight for weight in self.parameters() if weight.grad is None]

    def on_after_backward(self) -> None:
        # A first gradient is the CUDA graph's own output, whose memory the next batch's replay reuses.
        for weight in self._without_gradient:
            weight.grad = None if weight.grad is None else weight.grad.clone()
        self._without_gradient = []

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Run ``shared_step`` in float32, and log its results and ``val_metrics``."""
        self._evaluate(self.val_metrics, *pair(batch))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Run ``shared_step`` in float32, and log its results and ``test_metrics``."""
        self._evaluate(self.test_metrics, *pair(batch))

    def _evaluate(
        self, metrics: MetricCollection, inputs: Tensor, targets: Tensor, counts: bool = True
    ) -> None:
        # In float32, like the saved model. bfloat16's rounding adds up over the layers, and changes answers.
        with true_float32():
            step = self._tensor_step(inputs, targets)
            if counts:
                self._update(metrics, step, inputs, targets)
            if self.validated is not None and (compared := self._compared(step, inputs, targets)):
                self.validated.append(compared)
        means = {f"{metrics.prefix}{name}": value for name, value in _scalars(step).items()}
        values = means | {name: metric for name, metric in metrics.items() if name not in means}
        self.log_dict(values, prog_bar=True, batch_size=counts * len(inputs), sync_dist=True)

    def _update(self, metrics: MetricCollection, step: Tensors, inputs: Tensor, targets: Tensor) -> None:
        if len(metrics) and (compared := self._compared(step, inputs, targets)):
            for metric in metrics.children():
                metric.update(*compared)  # type: ignore[operator]

    def on_train_epoch_end(self) -> None:
        sums, self._sums = self._sums, {}
        if images := sums.pop("images", 0):
            values = {name: one.compute() for name, one in self.train_metrics.items() if one.update_called}
            values |= {f"train_{name}": total / images for name, total in sums.items()}
            self.log_dict(values, prog_bar=not self._in_stage, sync_dist=True)
        self.train_metrics.reset()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["epoch_sums"] = {name: float(total) for name, total in self._sums.items()}
        states = {name: metric.metric_state for name, metric in self.train_metrics.items()}
        checkpoint["train_metrics"] = [states := move_data_to_device(states, torch.device("cpu"))]
        if self.stage and self.trainer.world_size > 1:  # A dry run has neither a stage's name nor a Trainer.
            checkpoint["epoch_sums_by_rank"] = of_each_process(self.trainer, checkpoint["epoch_sums"])
            checkpoint["train_metrics"] = of_each_process(self.trainer, states)
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = plain = {}
        for name, value in self.hparams.items():
            with suppress(TypeError):  # Such an argument must be given to load_from_checkpoint again.
                plain[name] = _plain(value)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _restoring.get() or self.trainer.state.fn != "fit":
            return
        by_rank = checkpoint.get("epoch_sums_by_rank", [checkpoint.get("epoch_sums", {})])
        self._sums = sums = dict(of_this_process(self.trainer, by_rank))
        states = of_this_process(self.trainer, checkpoint.get("train_metrics", [{}]))
        if not states and "accuracy" in sums:  # Earlier releases kept the accuracy among the sums.
            counts = {"right": sums.pop("accuracy"), "images": sums["images"]}
            states = {"train_accuracy": {name: torch.tensor(count) for name, count in counts.items()}}
        for name, metric in self.train_metrics.items():
            for key, value in states.get(name, {}).items():
                setattr(metric, key, value)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = True,
        **kwargs: Any,
    ) -> Self:
        """Build the module from a checkpoint, as Lightning does. Nothing is downloaded.

        Args:
            checkpoint_path: A file that a Trainer saved, or a stopped run's ``checkpoints/last.ckpt``.
            map_location: The device for the weights. By default, the one that they were saved from.
            hparams_file: A YAML file of the constructor's arguments, which replaces the checkpoint's.
            strict: Whether the checkpoint must have exactly the module's weights, as it must by default.
            weights_only: Whether to refuse a file that could run code.
            kwargs: Arguments of the constructor that override the checkpoint's. A checkpoint keeps only
                numbers, text, paths (as text), tensors and containers of these, so pass any other again.
        """
        try:
            with setting(_restoring, True):
                return super().load_from_checkpoint(
                    checkpoint_path, map_location, hparams_file, strict, weights_only, **kwargs
                )
        except (KeyError, TypeError) as error:
            # The checkpoint also holds the arguments that a subclass fixes beside its **kwargs.
            twice = given_twice(error)
            rest = twice and _without_argument(checkpoint_path, twice, map_location, weights_only)
            if not rest and "required" not in str(error) and "pytorch-lightning_version" not in str(error):
                raise
            if not rest:
                raise IrmanetError(
                    f"{checkpoint_path} does not say how to build a {cls.__name__} ({error}). If it is a "
                    "checkpoint of that class, pass what is missing to load_from_checkpoint. A finished run "
                    "of `irmanet train` keeps its network in model/ instead, which Annotator.load(RUN) opens."
                ) from error
        return cls.load_from_checkpoint(rest, map_location, hparams_file, strict, weights_only, **kwargs)


def given_twice(error: Exception) -> str | None:
    """Return the argument of which an error says that a call got it twice, if the error says so."""
    found = re.search(r"multiple values for (?:keyword )?argument '(\w+)'", str(error))
    return found[1] if found else None


def _without_argument(source: Any, name: str, map_location: Any, weights_only: bool | None) -> BytesIO | None:
    """Return a copy of a checkpoint that lacks this argument of the constructor, if it has it."""
    if hasattr(source, "seek"):
        source.seek(0)
    checkpoint = torch.load(source, map_location or "cpu", weights_only=weights_only)
    if name not in (arguments := checkpoint.get(LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, {})):
        return None
    del arguments[name]
    torch.save(checkpoint, copy := BytesIO())
    copy.seek(0)
    return copy


def is_restoring() -> bool:
    """Whether ``load_from_checkpoint`` is building the module, and so brings its weights."""
    return _restoring.get()


def require_option(argument: str, value: object, options: Any) -> None:
    if value not in list(options):
        raise IrmanetError(f"{argument}={value!r} is none of {', '.join(options)}.")


def pair(batch: Any) -> Batch:
    """Return a batch's inputs and targets. A loader without labels gives its inputs as both."""
    return (batch, batch) if isinstance(batch, Tensor) else (batch[0], batch[min(1, len(batch) - 1)])


def _scalars(step: Tensors) -> Tensors:
    return {name: value for name, value in step.items() if not value.ndim}


def _plain(value: Any) -> Any:
    """Convert a value to what loads with ``weights_only``, or raise a ``TypeError``."""
    if value is None or type(value) in (bool, int, float, str, Tensor):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    raise TypeError(type(value))
