"""The TCP connections between node 0 and the other nodes, and how the nodes find each other."""

import json
import select
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from irmanet.core.nodes.failures import Cause, Failure
from irmanet.errors import IrmanetError

_SECONDS_TO_JOIN = 600
# The kernel probes a silent connection, so a node that loses its power or its network is missed in 30 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


class Link:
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


class Meeting:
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

    def accept(self, count: int) -> list[Link]:
        links: list[Link] = []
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
                links += filter(self._greet, [Link(server.accept()[0])])
        return links

    def connect(self) -> Link:
        while time.monotonic() < self._deadline:
            # Asked each time, since the store still has the port from before a restart.
            port = int(self._store.get(self._key)) if self._store else self._port
            with suppress(OSError):
                if self._greet(link := Link(socket.create_connection((self._address, port), 10))):
                    return link
            time.sleep(0.2)
        raise IrmanetError(f"Node 0 does not answer. {self._advice}")

    def _greet(self, link: Link) -> bool:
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


def listen(port: int = 0) -> socket.socket:
    """Open a server socket on all of this machine's addresses. Port 0 is any free port."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))
