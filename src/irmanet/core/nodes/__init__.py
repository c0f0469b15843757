"""One command on several machines, which torchrun or Slurm has started with one process on each.

Node 0 runs the command as it would alone. The other nodes wait until it shares work with them: filling the
cache, or training a stage with DDP. Each keeps a TCP connection to node 0, whose end shows that a node is
gone. Only JSON travels over that connection. The work itself is pickled to the shared file system.
"""

import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn, TypeVar

from irmanet.core.nodes.failures import Cause, Failure, PeerFailedError
from irmanet.core.nodes.links import Link, Meeting
from irmanet.core.nodes.work import read_work, written_work
from irmanet.core.signals import Interrupted, stop_request
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError, explain

T = TypeVar("T")


class _Nodes:
    """This process's place among the nodes. A singleton, since a launcher starts a process only once.

    Attributes:
        rank: This node's number.
        count: The number of nodes, which is 1 without a launcher.
        per_node: How many processes torchrun has started on this node. Only the first of them takes part.
    """

    def __init__(self) -> None:
        self.rank, self.count, self.per_node = 0, 1, 1
        self._links: list[Link] = []

    def lead(self, command: Callable[[], T], succeeded: Callable[[T], bool] = bool) -> T:
        """Run a command on node 0. On any other node, help until node 0 has ended, and exit as it does."""
        if not self._links and os.environ.keys() >= {"GROUP_RANK", "GROUP_WORLD_SIZE"}:
            self._join(os.environ)
        if self.rank:
            self._follow(self._links[0])
        code, reason = 1, "Its output says why."
        try:
            self._require_same_versions()
            result = command()
            code = 0 if succeeded(result) else 1
            return result
        except Interrupted as stop:
            code = int(stop.code or 0)
            raise
        except Exception as error:
            reason = explain(error) or reason
            raise
        finally:
            for link in self._links:
                link.send(ended=[code, reason])

    def share(self, work: Callable[[], T], folder: Path) -> T:
        """Call ``work`` on every node, and return node 0's result once all have finished.

        Args:
            work: Must be picklable. It finds its part by ``rank``, and asks ``have_failed`` now and then.
            folder: A folder that all nodes see.
        """
        if not self._links:
            return work()
        try:
            self._hand_out(work, folder)
            result = work()
        except (Exception, Interrupted) as error:
            for link in self._links:
                link.send(cancelled=True)
            stop_request.raise_if_stopped()
            self._raise_cause(Failure.of(error).cause)
            raise
        self._raise_cause()
        return result

    def have_failed(self) -> bool:
        """Whether another node has failed in the shared work, or is gone. This does not wait."""
        for link in self._links:
            link.read()
        return any(link.failure or link.said.get("cancelled") for link in self._links)

    def raise_if_failed(self) -> None:
        if self.have_failed():
            raise PeerFailedError("Another node has failed.")

    @property
    def addresses(self) -> tuple[str, str]:
        """The addresses by which the other nodes reach node 0, and this node."""
        if not self._links:
            return "127.0.0.1", "127.0.0.1"
        connection = self._links[0].connection
        here, there = (
            end[0].removeprefix("::ffff:") for end in (connection.getsockname(), connection.getpeername())
        )
        return there if self.rank else here, here

    def _require_same_versions(self) -> None:
        """Refuse a node with other libraries, whose part of the cache would stay under node 0's keys."""
        for link in self._links:
            for name, ours in _versions().items():
                if (theirs := link.said["versions"].get(name)) != ours:
                    raise IrmanetError(
                        f"{link.name} has {name} {theirs}, but node 0 has {ours}. Install the same on all."
                    )

    def _hand_out(self, work: Callable[[], object], folder: Path) -> None:
        with written_work(work, folder) as file:
            for link in self._links:
                link.said.pop("has_read", None)
                link.said.pop("done", None)
                link.send(work=file, cancelled=False, ended=None)
            self._wait_for("has_read")
        self.raise_if_failed()

    def _wait_for(self, key: str) -> None:
        """Wait until every node has sent this key or is gone. Once a node has failed, cancel the others."""
        while waiting := [link for link in self._links if link.is_open and key not in link.said]:
            waiting[0].read(0.2)
            for link in waiting if self.have_failed() else ():
                link.send(cancelled=True)

    def _raise_cause(self, own_cause: Cause | None = None) -> None:
        """Wait for the other nodes, and raise the failure of theirs that explains more than node 0's."""
        self._wait_for("done")
        failure = min((link.failure for link in self._links if link.failure), default=None)
        if failure and (own_cause is None or failure.cause < own_cause):
            if failure.cause == Cause.STOPPED:
                log(failure.message)
            failure.throw()

    def _follow(self, leader: Link) -> NoReturn:
        try:
            while leader.is_open:
                if file := leader.said.pop("work", None):
                    leader.send(**_take_part(file, leader))
                    stop_request.raise_if_stopped()
                else:
                    leader.read(None)
        except Interrupted as stop:
            leader.send(stopped=Failure.of(stop).signal)
            log(f"Node {self.rank} was stopped.")
            raise
        if not leader.said.get("ended"):
            raise IrmanetError(f"{leader.name} was killed, or can no longer be reached. Resume the run.")
        code, reason = leader.said["ended"]
        if code:
            log(f"{leader.name} " + (f"has failed. {reason}" if code == 1 else "was stopped."))
        raise SystemExit(code)

    def _join(self, variables: Mapping[str, str]) -> None:
        if int(variables.get("LOCAL_RANK", 0)):
            raise SystemExit(0)  # The node's first process starts a process for each device.
        self.rank, self.count = int(variables["GROUP_RANK"]), int(variables["GROUP_WORLD_SIZE"])
        self.per_node = int(variables.get("LOCAL_WORLD_SIZE", 1))
        if self.count > 1:
            greeting = {"node": self.rank, "host": socket.gethostname(), "versions": _versions()}
            meeting = Meeting(variables, greeting)
            self._links = [meeting.connect()] if self.rank else meeting.accept(self.count - 1)
        if self.rank:
            log(f"This is node {self.rank} of {self.count}. {self._links[0].name} shows the progress.")
        elif self._links:
            log(f"All {self.count} nodes have joined.")


nodes = _Nodes()


def _versions() -> dict[str, str]:
    from importlib.metadata import version  # A single node does not pay for this import.

    return {name: version(name) for name in ("irmanet", "torch", "pytorch-lightning", "timm", "kornia")}


def _take_part(file: str, leader: Link) -> dict[str, Failure | None]:
    """Do this node's part of the work in a file, and return the answer for node 0."""
    try:
        try:
            work = read_work(Path(file))
        finally:
            leader.send(has_read=True)
        work()
    except Exception as error:
        stop_request.raise_if_stopped()
        return {"done": Failure.of(error)}
    return {"done": None}
