import json
import re
import shutil

import pytest
import torch
import yaml
from mlflow import MlflowClient

from irmanet.core.files import read_csv
from irmanet.launch.folders import _new_folder
from irmanet.launch.hydra.composing import compose_launch
from irmanet.launch.launchers import share_out
from irmanet.methods.forest import KeypointForest
from irmanet.runs.folder import locked
from irmanet.runs.mlflow.store import configured_server, open_store
from tests.harness import FOREST, NETWORK, assert_mirrored, metrics_of, mlflow_statuses, state_of

ON_ARCHIVE = (*FOREST[1:], "data=table", "data.file=archive/labels.csv")


def test_a_finished_run_holds_what_the_docs_say_and_no_more(trained):
    run = trained("network")
    files = {str(path.relative_to(run)) for path in run.rglob("[!.]*") if path.is_file()}
    assert files == {
        *("config.yaml", "run.json", "fingerprints.json", "split.csv", "curves.csv", "checkpoints/last.ckpt"),
        *("model/annotator.json", "model/weights.safetensors", "model/MLmodel", "index/index.safetensors"),
        *("metrics.json", "predictions.csv", "matches.csv", "classes.csv", "confusion.png"),
        *("validation.csv", "reliability.png", "splits.csv", "index/seen.json", "hydra.json"),
        *("probabilities.csv", "roc_pr.png", "index/seen.bin", "environment.json"),
        *("pictures/batch.png", "pictures/matches.png", "pictures/mistakes.png"),
        *("pictures/unnamed/matches.png", "pictures/unnamed/mistakes.png"),
        *("classes.html", "pictures/classes.html", "pictures/unnamed/classes.html"),
    }
    assert list(read_csv(run / "predictions.csv")[0]) == ["image_id", "truth", "prediction", "confidence"]
    assert torch.load(run / "checkpoints/last.ckpt", weights_only=True)["state_dict"] == {}
    assert "features" not in yaml.safe_load((run / "config.yaml").read_text())


def test_mlflow_shows_the_runs_config_curves_data_and_versions(trained):
    folder = trained("network")
    assert_mirrored(folder, folder.parents[1] / "mlflow.db")
    client = MlflowClient(open_store(folder.parents[1]))
    run = client.get_run(state_of(folder)["mlflow_run_id"])
    assert run.info.run_name == "network test_resnet"
    assert (
        run.data.params.items()
        >= {"scheme": "irma", "recipe.batch_size": "8", "trainer.max_epochs": "3"}.items()
    )
    assert run.data.metrics.items() >= metrics_of(folder).items()
    assert run.data.tags["version.torch"] in torch.__version__
    assert run.inputs.dataset_inputs[0].dataset.name == "synthetic demo"
    assert {"config.yaml", "pictures"} <= {item.path for item in client.list_artifacts(run.info.run_id)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.tres=3"], "No job of this launch uses model.tres.* Did you mean model.trees"),
        (["+model.leaves=3"], "model.leaves is not a setting"),
        (["+colour=red"], "colour is not a setting"),
        (["features=hog"], "No job of this launch uses features"),
        (["trainer.max_epochs=3"], "No job of this launch uses trainer.max_epochs"),
        (["scheme=anatomy"], "scheme/anatomy.*anatomical"),
        (["scheme=irma,technical"], "Add -m"),
        (["-m", "model.trees=5,0"], "model.trees=0: Input should be greater than 0"),
        (["-m", "scheme=irma,irma2005"], "needs labels in a column '05_class'"),
        (["scheme.column=view"], "scheme.column=view holds no IRMA codes here. Add scheme=column"),
        (["seed.x=1"], "No job of this launch uses seed.x"),
        (["input=original", "input.clahe_limit=0.1"], "No job of this launch uses input.clahe_limit"),
        (["scheme=null"], "names no option"),
        (["-m", "experiment=radon_grid,null"], "cannot be swept"),
        (["seed"], "not an override"),
        (["--epochs=3"], "no flag --epochs"),
        (["data=irma"], "data.root is required"),
        (["data=irma", "data.root=nowhere"], "nowhere is not a folder"),
        (["data=irma", "data.root=outputs"], "outputs is not an IRMA folder"),
        (["hydra/launcher=joblib"], "Add -m"),
        (["-m", "hydra.run.dir=here"], "Use hydra.sweep.dir"),
        (["code_table=nowhere.txt"], "nowhere.txt: No such file"),
    ],
)
def test_a_wrong_command_ends_in_one_message_before_anything_starts(work, irmanet, arguments, message):
    ended = irmanet("train", *FOREST[1:], *arguments, expect=1)
    assert re.search(message, ended.err.splitlines()[-1])
    assert not (work / "outputs/runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=timm", "model.name=resnet_19"], "timm has no such network"),
        (
            [*NETWORK[1:5], "recipe=frozen", "recipe.head.epochs=0", "recipe.head.steps=0"],
            "nothing would be trained",
        ),
        (["trainer.accelerator=gpu", "trainer.devices=99"], "needs more than the"),
        (["model=timm", "model.name=resnet18.nope"], "nope"),
        (["model.pretrained=false", "input.size=40"], "does not work on input.size=40"),
        (["model=autoencoder", "features=raw", "features.size=1024", "model.max_width=null"], "GiB to train"),
    ],
)
def test_an_impossible_network_is_refused_before_anything_starts(work, irmanet, arguments, message):
    assert message in irmanet("train", "data.images=48", *arguments, expect=1).err
    assert not (work / "outputs/runs").exists()


def test_weights_that_cannot_be_downloaded_end_the_command_with_one_line(work, irmanet, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(work / "hub"))
    message = irmanet("train", "experiment=quick", "data.images=48", expect=1).err
    assert "irmanet: The pretrained weights of resnet18.a1_in1k could not be loaded" in message
    assert "Traceback" not in message
    assert not (work / "outputs/runs").exists()


def test_unreadable_images_stop_a_launch_unless_they_are_to_be_skipped(work, irmanet, archive):
    (archive.parent / "images/synthetic-0003.png").unlink()
    (archive.parent / "images/synthetic-0005.png").write_bytes(b"no image")
    message = irmanet("train", *ON_ARCHIVE, expect=1).err
    assert all(part in message for part in ("line 5", "0003.png: there is no such", "0005.png: not a PNG"))
    irmanet("train", *ON_ARCHIVE, "data.skip_unreadable=true", "hydra.run.dir=run")
    assert [row["image_id"][-8:] for row in read_csv(work / "run/skipped.csv")] == ["0003.png", "0005.png"]
    assert state_of(work / "run")["data"]["left_out"] == 2


def test_a_split_that_leaks_is_refused(irmanet, archive):
    shutil.copy(archive.parent / "images/synthetic-0012.png", archive.parent / "images/synthetic-0000.png")
    assert (
        "the same picture as images/synthetic-0012.png in test" in irmanet("train", *ON_ARCHIVE, expect=1).err
    )


@pytest.mark.slow
def test_paths_are_taken_as_typed_and_m_may_stand_anywhere(work, irmanet, archive):
    odd = archive.parent.rename(work / "Röntgen (a=1), [it's] 100%?#")
    irmanet(
        "train", *FOREST[1:], "data=table", "-m", f"data.file={odd.name}/labels.csv", f"output_root={odd}/out"
    )
    (run,) = (odd / "out/runs").glob("*/*/")
    assert_mirrored(run, odd / "out/mlflow.db")
    assert len({path.stat().st_ino for path in (odd / "out/artifacts").rglob("weights.safetensors")}) == 1


def test_a_key_needs_only_one_job_that_uses_it_and_equal_jobs_run_once():
    jobs = compose_launch(
        ["model=forest,autoencoder", "input=padded,clahe", "model.trees=7"], multirun=True
    ).jobs
    assert [job.name for job in jobs] == [
        "model=forest,input=padded",
        "model=forest,input=clahe",
        "model=autoencoder",
    ]
    assert jobs[0].config.method.model.trees == 7


def test_overrides_mean_what_they_say():
    def job(*arguments):
        return compose_launch(arguments, multirun=True).jobs[0]

    assert job("model=autoencoder", "model.hidden.0=64", "experiment=null").config.method.model.hidden == (
        64,
    )
    assert job("model=forest,autoencoder", "features=raw50").name == "model=forest"
    assert job("model.name=resnet18").choices["model"] == "resnet18"
    assert not job("experiment=quick", "recipe=frozen").config.uses("trainer.max_epochs")


def test_a_users_configs_are_found_and_never_ignored(work, irmanet):
    (work / "mine/experiment").mkdir(parents=True)
    (work / "mine/experiment/seven.yaml").write_text("# @package _global_\nseed: 7\n")
    assert compose_launch(["+experiment=seven"], False, work / "mine").jobs[0].config.seed == 7
    (work / "mine/experiment/quick.yaml").write_text("# @package _global_\nseed: 7\n")
    assert "name of a packaged config" in irmanet("train", "--config-dir", "mine", expect=1).err


def test_a_users_config_that_is_older_than_a_key_takes_that_key(work):
    (work / "mine/data").mkdir(parents=True)
    (work / "mine/data/ours.yaml").write_text("name: table\nfile: ours.csv\nskip_unreadable: false\n")
    (job,) = compose_launch(["data=ours", "data.patient=MRN"], False, work / "mine").jobs
    assert job.config.data.patient == "MRN"


def test_hydra_shows_the_config(irmanet, monkeypatch):
    monkeypatch.setattr("sys.argv", ["irmanet"])
    assert yaml.safe_load(irmanet("train", "--cfg", "job", "seed=5").out)["seed"] == 5


def test_a_failing_job_stops_no_other_and_is_retried_by_resume(work, irmanet, monkeypatch):
    fit = KeypointForest.fit
    with monkeypatch.context() as patch:
        patch.setattr(
            KeypointForest, "fit", lambda self, task, runner: 1 / task.seed and fit(self, task, runner)
        )
        ended = irmanet("train", "-m", *FOREST, "seed=0,1", "hydra.sweep.dir=sweep", expect=1)
    assert "seed=0 failed: ZeroDivisionError" in ended.out
    assert mlflow_statuses(work / "outputs/mlflow.db") == ["FAILED", "FINISHED"]
    assert "ZeroDivisionError" in next(work.glob("outputs/artifacts/**/traceback.txt")).read_text()
    untouched = (work / "sweep/seed=1/metrics.json").stat().st_mtime_ns
    irmanet("resume", "sweep")
    assert mlflow_statuses(work / "outputs/mlflow.db") == ["FINISHED", "FINISHED"]
    assert (work / "sweep/seed=1/metrics.json").stat().st_mtime_ns == untouched


def test_training_that_diverges_fails_instead_of_saving_nonsense(work, irmanet):
    assert "diverged" in irmanet("train", *NETWORK, "recipe.lr=1e30", "hydra.run.dir=run", expect=1).out
    assert not (work / "run/model").exists()


@pytest.mark.slow
def test_a_named_folder_takes_a_wider_grid_but_no_other_config(work, irmanet):
    sweep = ("train", "-m", *FOREST, "hydra.sweep.dir=sweep")
    irmanet(*sweep, "scheme=technical")
    irmanet(*sweep, "scheme=irma,technical")
    assert mlflow_statuses(work / "outputs/mlflow.db") == ["FINISHED"] * 2
    assert "seed was 0, not 1" in irmanet(*sweep, "scheme=irma,technical", "seed=1", expect=1).err
    assert "holds a sweep" in irmanet("train", *FOREST, "hydra.run.dir=sweep", expect=1).err
    with locked(work / "sweep"):
        assert "in use" in irmanet(*sweep, "scheme=technical", expect=1).err
        assert "in use" in irmanet("resume", "sweep", expect=1).err


def test_a_users_files_are_not_overwritten_by_a_run(work, irmanet):
    (work / "mine/model").mkdir(parents=True)
    assert "would overwrite" in irmanet("train", *FOREST, "hydra.run.dir=mine", expect=1).err


def test_launches_in_one_second_get_different_folders(work):
    assert len({_new_folder(work) for _ in range(5)}) == 5


def test_a_run_that_lost_its_metrics_is_not_sent_back_to_resume(work, irmanet, trained):
    run = shutil.copytree(trained("forest"), work / "run")
    (run / "metrics.json").unlink()
    shown = irmanet("resume", "run", expect=1).out
    assert "run has finished, but its metrics.json is gone" in shown
    assert shown.endswith("irmanet train --like run\n")
    assert "irmanet resume" not in shown


def test_a_later_format_is_refused_rather_than_misread(work, irmanet, trained):
    run = shutil.copytree(trained("forest"), work / "run")
    (run / "run.json").write_text(json.dumps({**state_of(run), "format": 99}))
    assert "has format 99" in irmanet("resume", "run", expect=1).err


def test_parallel_jobs_get_a_gpu_or_a_share_of_the_cores_each():
    assert [share["OMP_NUM_THREADS"] for share in share_out(-1, 2, 16, [], 1)] == ["8", "8"]
    assert [share["CUDA_VISIBLE_DEVICES"] for share in share_out(-1, 9, 16, list("4567"), 2)] == [
        "4,5",
        "6,7",
    ]
    assert [share["CUDA_VISIBLE_DEVICES"] for share in share_out(3, 9, 16, list("01"), 1)] == ["0", "1", "0"]


def test_a_run_stays_with_the_store_it_was_launched_with(work, irmanet, monkeypatch):
    first, second = (
        shutil.copy(work / "outputs/mlflow.db", work / name) for name in ("first.db", "second.db")
    )
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{first}")
    with monkeypatch.context() as patch:
        patch.setattr(KeypointForest, "fit", None)
        irmanet("train", *FOREST, "hydra.run.dir=run", expect=1)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{second}")
    irmanet("resume", "run")
    assert (mlflow_statuses(first), mlflow_statuses(second)) == (["FINISHED"], [])


def test_a_servers_password_is_not_recorded(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:p%40ss@127.0.0.1:5000/path")
    assert configured_server() == "http://127.0.0.1:5000/path"


def test_the_closing_table_speaks_of_test_errors_only_if_it_has_some(work, irmanet):
    shown = irmanet("train", *FOREST, "split.test=0").out
    assert ("val accuracy" in shown, "test means" in shown) == (True, False)
