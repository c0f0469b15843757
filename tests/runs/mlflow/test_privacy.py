"""What a real MLflow server on loopback is sent."""

import shutil
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from mlflow import MlflowClient
from torch import nn

from irmanet.core.files import read_csv, write_csv
from irmanet.errors import IrmanetError
from irmanet.evaluation import reporting
from irmanet.launch import job
from irmanet.launch.hydra.composing import compose_launch
from irmanet.runs.folder import Run
from irmanet.runs.mlflow.finding import find_run
from irmanet.runs.mlflow.privacy import Redaction
from tests.harness import AUTOENCODER, state_of

pytestmark = pytest.mark.slow
NAME = "Mustermann"
TABLE = (*AUTOENCODER[1:], "data=table", "data.skip_unreadable=true")


def named_table(archive, folder):
    """The demo data with a patient's name in every path, and one image that cannot be read."""
    rows = read_csv(archive)
    folder.mkdir(parents=True)
    for number, row in enumerate(rows):
        row["image"] = shutil.copy(archive.parent / row["image"], folder / f"{NAME}_{number}.png").name
    (folder / rows[0]["image"]).write_text("damaged")
    write_csv(folder / f"{NAME}.csv", list(rows[0]), (list(row.values()) for row in rows))
    return folder / f"{NAME}.csv"


def files_with_the_name(home):
    return {path.name for path in home.rglob("*") if path.is_file() and NAME.encode() in path.read_bytes()}


def test_a_server_learns_no_name_unless_asked(mlflow_server, work, archive, pictures, irmanet, monkeypatch):
    home, port = mlflow_server
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    first, second = (named_table(archive, work / f"{NAME}{number}") for number in (1, 2))
    root = work / f"{NAME}-outputs"
    common = (*TABLE, f"output_root={root}", "tracking.upload_pictures=true")
    draw, write_model, named_sheets = reporting.save_picture, job.write_model, set()

    def sheet(title, rows, original=reporting.contact_sheet, **layout):
        picture = original(title, rows, **layout)
        picture.info["named"] = NAME in str([tile.caption for row in rows for tile in row])
        return picture

    def save(picture, path):
        draw(picture, path)
        if picture.info.get("named"):
            named_sheets.add(path.read_bytes())

    def add_a_table(folder, annotator):
        write_model(folder, annotator)
        (folder / "later.csv").write_text(NAME)

    def fail(*_):
        raise IrmanetError(f"{first} is gone.")

    monkeypatch.setattr(reporting, "contact_sheet", sheet)
    monkeypatch.setattr(reporting, "save_picture", save)
    monkeypatch.setattr(job, "write_model", fail)
    irmanet("train", "-m", *common, f"data.file={first},{second}", f"hydra.sweep.dir={NAME}", expect=1)
    assert [run.info.status for run in MlflowClient().search_runs(["1"])] == ["FAILED"] * 2
    assert files_with_the_name(home) == set()

    monkeypatch.setattr(job, "write_model", add_a_table)
    run = min(path.parent for path in (work / NAME).glob("*/run.json"))
    run_id = state_of(run)["mlflow_run_id"]
    assert "output_root=" in irmanet("resume", run_id, expect=1).err
    irmanet("resume", run_id, f"output_root={root}")
    irmanet("resume", run, "trainer.max_epochs=5")
    finished = MlflowClient().search_runs(["1"], "status = 'FINISHED'")
    assert {one.info.run_name for one in finished} == {
        "data.file=withheld",
        "data.file=withheld,max_epochs=5",
    }
    assert files_with_the_name(home) == set()
    sent = next(home.rglob(run_id)) / "artifacts"
    assert yaml.safe_load((sent / "config.yaml").read_text())["data"]["file"] == "withheld"
    assert len(list(home.glob("files/*/models/*/artifacts/weights.safetensors"))) == len(finished)
    assert (sent / "environment.json").exists()
    assert (sent / "pictures/unnamed/matches.png").exists()
    assert named_sheets
    assert named_sheets.isdisjoint(path.read_bytes() for path in home.rglob("*.png"))
    moved = run.rename(root / "kept")
    assert find_run(run_id, root) == moved

    irmanet("train", *common, f"data.file={first}", "tracking.upload_names=true")
    assert files_with_the_name(home) >= {"config.yaml", "predictions.csv", "skipped.csv"}
    assert not named_sheets.isdisjoint(path.read_bytes() for path in home.rglob("*.png"))


@contextmanager
def slow_to_store_weights(port):
    """A proxy in front of the server."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            time.sleep(3 if self.path.endswith("weights.safetensors") else 0)
            connection = HTTPConnection("127.0.0.1", port)
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            self.send_response(answer.status)
            self.end_headers()
            self.wfile.write(answer.read())
            connection.close()

        do_GET = do_POST = do_PUT = do_PATCH = forward  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy.server_port
        proxy.shutdown()


def test_an_upload_may_take_longer_than_an_answer(mlflow_server, work, irmanet, monkeypatch):
    with slow_to_store_weights(mlflow_server[1]) as port:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
        irmanet("train", *AUTOENCODER, "tracking.experiment=slow", "hydra.run.dir=run")
    assert state_of(work / "run")["published"] == "FINISHED"


class Net(nn.Conv2d):
    def __init__(self, shape, weights=None):
        super().__init__(3, *shape)


def test_a_model_that_holds_a_users_text_stays_at_home(mlflow_server, work, irmanet, monkeypatch):
    home, port = mlflow_server
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    own = f"model.backbone={{_target_:{__name__}.Net,shape:[4,3],weights:[/home/Okafor/net.pt]}}"
    told = irmanet("train", "data.images=48", "model=discriminant", "input.size=48", own).err
    assert "holds the text of model.backbone.weights, which" in told
    assert not [path for path in home.rglob("*") if path.is_file() and b"Okafor" in path.read_bytes()]


def test_parts_of_paths_in_the_settings_are_withheld(tmp_path):
    overrides = ["data=folder", "data.root=.", "data.exclude=[DOE_JOHN]", "data.patient_pattern=(ROE|DOE)"]
    (job,) = compose_launch(overrides, multirun=False).jobs
    assert "DOE" not in str(Redaction(Run(tmp_path), job.config).settings())


@pytest.mark.parametrize(("split", "is_shown"), [("lists/DOE.txt", False), ("DOE", False), ("Set Id", True)])
def test_a_list_of_test_images_is_withheld_and_a_column_is_not(tmp_path, split, is_shown):
    (tmp_path / "DOE").touch()
    overrides = ["data=table", f"data.file={tmp_path / 't.csv'}", f"data.split={split}"]
    (job,) = compose_launch(overrides, multirun=False).jobs
    assert (split in str(Redaction(Run(tmp_path), job.config).settings())) == is_shown
