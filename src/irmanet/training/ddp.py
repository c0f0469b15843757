"""DDP: how its processes start and stop, and batch normalisation across them.

The processes are spawned for one stage, so that none repeats the sweep, the test or the logging. On each
node the process that spawned them stays outside DDP, and ends them if another process or node fails.
Lightning's own spawning does not serve: it cannot end them, and it takes a file descriptor for each tensor.
"""

import io
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.plugins import LayerSync
from timm.layers import convert_sync_batchnorm
from torch import nn

from irmanet.core.hardware import Hardware
from irmanet.core.nodes import nodes
from irmanet.core.nodes.failures import Cause, Failure
from irmanet.core.nodes.links import listen
from irmanet.core.seeding import seed_generators
from irmanet.core.signals import STOP_SIGNALS, stop_request
from irmanet.training.lightning_internals import silence_known_messages

# How long processes get to end by themselves once another has failed. NCCL would wait for half an hour.
_SECONDS_TO_END = 10
_SECONDS_AS_ORPHAN = 60
CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


class WholeBatchNorm(LayerSync):
    """Converts to synchronised batch normalisation with timm's converter.

    Lightning's converter drops the activation that timm keeps inside a normalisation layer. Only the copies
    in DDP's processes are converted. Their weights keep their names, and so fit the Annotator's modules.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # The copy ends with its process.


def fit_in_processes(
    trainer: Trainer, module: LightningModule, batches: LightningDataModule, start: Path | None, folder: Path
) -> None:
    """Call ``trainer.fit`` in a process for each device of each node, and take over its weights and metrics.

    Args:
        start: The checkpoint to go on from.
        folder: A folder that all nodes see.
    """
    module.cpu()  # An earlier stage may have left it on a GPU.
    state = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.benchmark,
        torch.initial_seed(),
    )
    stage = _dumps((trainer, module, batches, start, state))
    with listen() as free:
        variables = {"MASTER_PORT": str(free.getsockname()[1])}
    variables |= {name: os.environ[name] for name in os.environ.keys() & {CUBLAS_WORKSPACE}}
    if on_cpu := trainer.strategy.root_device.type == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""  # Lightning would start CUDA on any node that has a card.
    hardware = Hardware(
        accelerator="cpu" if on_cpu else "gpu", devices=trainer.num_devices, precision="auto", compile=None
    )
    result = nodes.share(partial(_run_processes, stage, hardware, variables), folder)
    weights, metrics = torch.load(io.BytesIO(result), map_location="cpu", weights_only=True)
    module.load_state_dict(weights, strict=False)  # A callback may have added layers.
    trainer.callback_metrics.update(metrics)


def _dumps(content: object) -> bytes:
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def _run_processes(stage: bytes, hardware: Hardware, variables: Mapping[str, str]) -> bytes:
    """Run this node's processes to their end, and return the first one's result."""
    hardware.require()
    context = multiprocessing.get_context("spawn")
    processes: dict[Connection, BaseProcess] = {}
    process: BaseProcess

    def stop() -> None:
        for process in processes.values():
            process.terminate()

    try:
        for rank in range(hardware.processes):
            ours, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_process, args=(theirs, {**_environment(rank), **variables}))
                process.start()
                processes[ours] = process
        for pipe in processes:  # Only now, so that all load their libraries at the same time.
            with suppress(OSError):
                pipe.send_bytes(stage)
        with stop_request.deferred(stop):
            outcomes = _outcomes(processes)
    finally:
        for pipe, process in processes.items():
            process.kill()
            process.join()
            pipe.close()
    if failures := [outcome for outcome in outcomes if isinstance(outcome, Failure)]:
        stop_request.raise_if_stopped()
        min(failures).throw()
    return b"".join(outcome for outcome in outcomes if isinstance(outcome, bytes))


def _environment(local_rank: int) -> dict[str, str]:
    """Return the variables from which Lightning and torch learn a process's place."""
    leader, here = nodes.addresses
    variables = {"MASTER_ADDR": leader, "NODE_RANK": str(nodes.rank), "LOCAL_RANK": str(local_rank)}
    variables["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    if nodes.count > 1 and "GLOO_SOCKET_IFNAME" not in os.environ:
        # gloo would take the address of the host's name, which on Debian and Ubuntu is a loopback address.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == here for address in addresses):
                variables["GLOO_SOCKET_IFNAME"] = interface
    return variables


def _outcomes(processes: Mapping[Connection, BaseProcess]) -> list[bytes | Failure]:
    """Wait for what each process sends and for its end, but only briefly once anything has failed."""
    outcomes: dict[Connection, bytes | Failure] = {}
    deadline = math.inf
    while time.monotonic() < deadline:
        silent = [pipe for pipe in processes if pipe not in outcomes]
        living = [process.sentinel for process in processes.values() if process.is_alive()]
        if not (silent or living):
            break
        ready = wait([*silent, *living], timeout=0.5)
        for pipe in filter(ready.__contains__, silent):
            try:
                outcomes[pipe] = pipe.recv()
            except (EOFError, OSError):
                outcomes[pipe] = _why_silent(processes[pipe])
        if nodes.have_failed() or any(isinstance(outcome, Failure) for outcome in outcomes.values()):
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_END)
    stuck = Failure(Cause.CONSEQUENCE, "Another of DDP's processes has failed.")
    return [outcomes.get(pipe, stuck) for pipe in processes]


def _why_silent(process: BaseProcess) -> Failure:
    process.join()
    if (number := -(process.exitcode or 0)) in STOP_SIGNALS:
        return Failure(Cause.STOPPED, signal=number)
    if number == 9:
        return Failure(Cause.EXPLAINED, "One of DDP's processes was killed, perhaps for lack of memory.")
    return Failure(Cause.BUG, f"One of DDP's processes ended with the code {process.exitcode}.")


def _process(pipe: Connection, variables: Mapping[str, str]) -> None:
    """Train as one of DDP's processes, and send the result or the failure to the parent."""
    os.environ.update(variables)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    silence_known_messages()  # A spawned process inherits no filters.
    outcome: bytes | Failure
    try:
        outcome = _fit(*torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False))
    except BaseException as error:
        outcome = Failure.of(error)
    with suppress(OSError):
        pipe.send(outcome)


def _fit(
    trainer: Trainer, module: LightningModule, batches: LightningDataModule, start: Path | None, state: Any
) -> bytes:
    strict, warn, torch.backends.cudnn.benchmark, seed = state
    if strict:
        torch.use_deterministic_algorithms(True, warn_only=warn)
    seed_generators(seed)
    trainer.fit(module, datamodule=batches, ckpt_path=start)
    weights = module.state_dict()  # In every process, since a metric's state may be gathered from all.
    return _dumps((weights, dict(trainer.callback_metrics))) if trainer.is_global_zero else b""


def _end_with_parent() -> None:
    """Once the parent is gone, stop with a checkpoint, or without one if no other process answers."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_SECONDS_AS_ORPHAN)
        os._exit(1)
