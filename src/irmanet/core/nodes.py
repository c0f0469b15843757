"""One command on several machines, which torchrun or Slurm has started with one process on each.

Node 0 runs the command as it would alone. The other nodes wait until it shares work with them: filling the
cache, or training a stage with DDP. Each keeps a TCP connection to node 0, whose end shows that a node is
gone. Only JSON travels over that connection. The work itself is pickled to the shared file system.
"""

import json
import os
import pickle
import re
import select
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from irmanet.core.files import writing
from irmanet.core.plugins.instantiate import import_folders, importing_from
from irmanet.core.signals import Interrupted, stop_request
from irmanet.core.terminal import log
from irmanet.errors import IrmanetError, explain, first_line

_SECONDS_TO_JOIN = 600
# The kernel probes a silent connection, so a node that loses its power or its network is missed in 30 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
_WORK_PREFIX = ".work-for-nodes-"
_BROKEN_CONNECTION = re.compile(r"gloo/transport|NCCL (communicator was aborted|error)|ncclRemoteError")

T = TypeVar("T")


class Cause(IntEnum):
    """Why a process failed. Where several processes fail, the lowest cause is reported."""

    STOPPED = 0
    EXPLAINED = 1
    BUG = 2
    CONSEQUENCE = 3


class PeerFailedError(IrmanetError):
    """A process cannot go on, since another process of the run has ended or cannot be reached."""


class ProcessError(RuntimeError):
    """An unexpected error in another process. Its cause holds that process's traceback."""


class Failure(NamedTuple):
    """An exception as plain values, to be raised again in another process."""

    cause: Cause
    message: str = ""
    details: str = ""
    signal: int = 0

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, Interrupted) and (number := int(error.code or 0) - 128):
            return cls(Cause.STOPPED, signal=number)
        details = "".join(traceback.format_exception(error))
        if isinstance(error, PeerFailedError | Interrupted):
            return cls(Cause.CONSEQUENCE, explain(error) or "Another process was stopped.", details)
        if message := explain(error):
            return cls(Cause.EXPLAINED, message, details)
        if isinstance(error, ProcessError):
            return cls(Cause.BUG, str(error), details)
        if type(error).__name__.startswith("Dist") or _BROKEN_CONNECTION.search(str(error)):
            return cls(Cause.CONSEQUENCE, f"DDP's processes lost contact: {first_line(error)}", details)
        return cls(Cause.BUG, f"{type(error).__name__}: {first_line(error)}", details)

    def throw(self) -> NoReturn:
        if self.cause == Cause.STOPPED:
            stop_request.received.append(self.signal)
            raise Interrupted(self.signal)
        kinds: dict[Cause, type[Exception]] = {Cause.BUG: ProcessError, Cause.CONSEQUENCE: PeerFailedError}
        raise kinds.get(self.cause, IrmanetError)(self.message) from (
            RuntimeError(self.details) if self.details else None
        )


class _Link:
    """The connection to another node, which carries a JSON object a line.

    Attributes:
        said: The newest value of each key that the node has sent.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.is_open, self._unread = connection, True, b""
        self.said: dict[str, Any] = {"done": None}
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in filter(vars(socket).__contains__, _KEEPALIVE):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])

    def send(self, **message: object) -> None:
        with suppress(OSError):  # The next read finds the connection closed.
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def read(self, seconds: float | None = 0) -> None:
        """Take in what has arrived, after waiting this long for it."""
        while self.is_open and select.select([self.connection], [], [], seconds)[0]:
            try:
                received = self.connection.recv(65536)
                *lines, self._unread = (self._unread + received).split(b"\n")
                for line in lines:
                    self.said.update(json.loads(line))
            except (OSError, ValueError, TypeError):
                received = b""
            self.is_open, seconds = bool(received), 0

    @property
    def name(self) -> str:
        return f"Node {self.said['node']} ({self.said['host']})"

    @property
    def failure(self) -> Failure | None:
        """How the node has failed in the current work, or why it has left."""
        if number := self.said.get("stopped"):
            return Failure(Cause.STOPPED, f"{self.name} was told to stop.", signal=number)
        if not self.is_open:
            return Failure(Cause.EXPLAINED, f"{self.name} was killed, or can no longer be reached.")
        if failed := self.said.get("done"):
            failure = Failure(*failed)
            return failure._replace(message=f"{self.name}: {failure.message}")
        return None


class _Nodes:
    """This process's place among the nodes. A singleton, since a launcher starts a process only once.

    Attributes:
        rank: This node's number.
        count: The number of nodes, which is 1 without a launcher.
        per_node: How many processes torchrun has started on this node. Only the first of them takes part.
    """

    def __init__(self) -> None:
        self.rank, self.count, self.per_node = 0, 1, 1
        self._links: list[_Link] = []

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
        with _written(work, folder) as file:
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

    def _follow(self, leader: _Link) -> NoReturn:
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
            meeting = _Meeting(variables, greeting)
            self._links = [meeting.connect()] if self.rank else meeting.accept(self.count - 1)
        if self.rank:
            log(f"This is node {self.rank} of {self.count}. {self._links[0].name} shows the progress.")
        elif self._links:
            log(f"All {self.count} nodes have joined.")


nodes = _Nodes()


class _Meeting:
    """Connects the nodes at ``MASTER_ADDR`` and ``MASTER_PORT``.

    Where torchrun's store listens on that port, node 0 takes a free port and announces it in the store.
    """

    def __init__(self, variables: Mapping[str, str], greeting: Mapping[str, object]) -> None:
        self._address, self._port = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
        self._key = f"irmanet/{variables.get('TORCHELASTIC_RUN_ID')}"
        self._greeting, self._deadline = {**greeting, "key": self._key}, time.monotonic() + _SECONDS_TO_JOIN
        self._store = None
        if variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            from torch.distributed import TCPStore

            self._store = TCPStore(self._address, self._port)

    def accept(self, count: int) -> list[_Link]:
        links: list[_Link] = []
        try:
            server = listen(0 if self._store else self._port)
        except OSError as error:
            raise IrmanetError(
                f"Port {self._port} is taken on node 0. Name another in MASTER_PORT."
            ) from error
        with server:
            if self._store:
                self._store.set(self._key, str(server.getsockname()[1]))
            while len(links) < count:
                if not select.select([server], [], [], max(0, self._deadline - time.monotonic()))[0]:
                    raise IrmanetError(
                        f"Only {len(links) + 1} of {count + 1} nodes have joined. {self._advice}"
                    )
                links += filter(self._greet, [_Link(server.accept()[0])])
        return links

    def connect(self) -> _Link:
        while time.monotonic() < self._deadline:
            # Asked each time, since the store still has the port from before a restart.
            port = int(self._store.get(self._key)) if self._store else self._port
            with suppress(OSError):
                if self._greet(link := _Link(socket.create_connection((self._address, port), 10))):
                    return link
            time.sleep(0.2)
        raise IrmanetError(f"Node 0 does not answer. {self._advice}")

    def _greet(self, link: _Link) -> bool:
        """Exchange names, and return whether the other end is a node of this run."""
        link.send(**self._greeting)
        link.read(10)
        if link.said.get("key") != self._key:
            link.connection.close()
            return False
        return True

    @property
    def _advice(self) -> str:
        return f"Every node must run the command, and reach {self._address} on any TCP port."


def _versions() -> dict[str, str]:
    from importlib.metadata import version  # A single node does not pay for this import.

    return {name: version(name) for name in ("irmanet", "torch", "pytorch-lightning", "timm", "kornia")}


def listen(port: int = 0) -> socket.socket:
    """Open a server socket on all of this machine's addresses. Port 0 is any free port."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


@contextmanager
def _written(work: Callable[[], object], folder: Path) -> Iterator[str]:
    """Pickle work to a temporary file that only this user can read or write, and yield its path."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=_WORK_PREFIX, dir=folder.absolute()) as file:
        with writing(folder):
            pickle.dump(partial(_call, pickle.dumps(work), import_folders()), file)
            file.flush()
            os.fsync(file.fileno())
        yield file.name


def _call(work: bytes, imports: Sequence[str]) -> object:
    """Do pickled work with the user's modules importable, since only node 0 reads ``--config-dir``."""
    with importing_from(imports):
        return pickle.loads(work)()


def _take_part(file: str, leader: _Link) -> dict[str, Failure | None]:
    """Do this node's part of the work in a file, and return the answer for node 0."""
    try:
        try:
            work = _read(Path(file))
        finally:
            leader.send(has_read=True)
        work()
    except Exception as error:
        stop_request.raise_if_stopped()
        return {"done": Failure.of(error)}
    return {"done": None}


def _read(path: Path) -> Callable[[], object]:
    """Unpickle work. Its path has come over the network, so the file must be one that this user wrote."""
    try:
        file = os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb")
    except OSError as error:
        raise IrmanetError(
            f"{path.parent} is not the folder that node 0 sees ({error.strerror}). All nodes must have the "
            "run's folder and output_root on a shared file system, under the same paths."
        ) from error
    with file:
        if not path.name.startswith(_WORK_PREFIX) or os.fstat(file.fileno()).st_uid != os.geteuid():
            raise IrmanetError(f"{path} is not this user's work for the nodes. Run every node as one user.")
        return pickle.load(file)
