"""Two network namespaces, joined by a virtual cable and to nothing else, that stand in for two machines."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager

import pytest

from tests.harness import kill_tree

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


class Cluster:
    def __init__(self, names, folder, stack):
        self._names, self._folder, self._stack = names, folder, stack

    def torchrun(self, *arguments, per_node=1):
        """Start `irmanet` under torchrun on each node, with its output in ``node0.log`` and ``node1.log``."""
        agents = []
        for rank, name in enumerate(self._names):
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes=2", f"--node-rank={rank}", f"--nproc-per-node={per_node}"]
            command += [f"--master-addr={ADDRESSES[0]}", "-m", "irmanet", *arguments]
            with (self._folder / f"node{rank}.log").open("w") as log:
                agents.append(subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log))
            self._stack.callback(agents[-1].wait)
            self._stack.callback(lambda agent: agent.poll() is None and kill_tree(agent.pid), agents[-1])
        return agents

    def log(self, rank):
        return (self._folder / f"node{rank}.log").read_text()

    def unplug(self, rank):
        _ip("-n", self._names[rank], "link", "set", "cable", "down")


@contextmanager
def two_nodes(folder):
    """Yields a ``Cluster`` whose nodes work in this folder. Skips the test where that is not allowed."""
    if not (shutil.which("ip") and os.geteuid() == 0):
        pytest.skip("making network namespaces needs root and `ip`")
    first, second = names = [f"irmanet-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with ExitStack() as stack:
        try:
            for name in names:
                _ip("netns", "add", name)
                stack.callback(_ip, "netns", "delete", name)
            _ip("link", "add", "cable", "netns", first, "type", "veth", "peer", "cable", "netns", second)
        except subprocess.CalledProcessError as refusal:
            pytest.skip(f"network namespaces cannot be made here: {refusal.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for interface in ("lo", "cable"):
                _ip("-n", name, "link", "set", interface, "up")
        yield Cluster(names, folder, stack)
