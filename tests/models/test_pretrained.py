"""Pretrained weights, from a mock hub on loopback."""

import hashlib
import io
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import timm
import torch

# The hub's client reads its environment once, so this needs a process of its own.
LOAD_TWICE = """
from irmanet.core.environment import paused_gc

with paused_gc():
    import timm, torch
    from irmanet.models.backbone import Backbone

for name in ("test_resnet", "test_vit"):
    first = Backbone(name, 64, 1, weights=name).state_dict()
    print(flush=True)
    input()
    again = Backbone(name, 64, 1, weights=name).state_dict()
    assert all(torch.equal(first[key], again[key]) for key in first)
    print(flush=True)
    input()
"""


@pytest.mark.slow
def test_cached_weights_are_the_same_and_cost_no_request(tmp_path):
    pickled = io.BytesIO()
    torch.save(timm.create_model("test_vit").state_dict(), pickled)
    files = {
        "/timm/test_resnet.r160_in1k/resolve/main/model.safetensors": safetensors.torch.save(
            timm.create_model("test_resnet").state_dict()
        ),
        "/timm/test_vit.r160_in1k/resolve/main/pytorch_model.bin": pickled.getvalue(),
    }
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(self.path)
            content = files.get(self.path, b"")
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_GET = do_HEAD = answer  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        asked = []
        with subprocess.Popen([sys.executable, "-c", LOAD_TWICE], env=environment, **pipes) as loader:
            while loader.stdout.readline():
                asked.append(bool(requests))
                requests.clear()
                loader.stdin.write(b"\n")
                loader.stdin.flush()
        hub.shutdown()
    assert (loader.returncode, asked) == (0, [True, False, True, False])
