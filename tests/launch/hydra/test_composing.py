import inspect
import re
import shutil
import subprocess
import sys
from typing import get_args

import pytest
import yaml
from pydantic import BaseModel
from pytorch_lightning import Trainer

from irmanet.core.settings import TRAINER_FLAGS, within
from irmanet.errors import IrmanetError
from irmanet.launch.hydra.composer import values_of
from irmanet.launch.hydra.composing import compose_job, compose_launch
from irmanet.launch.hydra.grid import Grid, packaged_settings
from irmanet.launch.hydra.internals import CONF, hydra_loader
from irmanet.methods import METHODS
from irmanet.runs.config import RunConfig

FOCAL = {"_target_": "my.Focal", "gamma": 2}
FILES = {
    "experiment/slots.yaml": "# @package _global_\nrecipe: {loss: plain}\naugment: {extra: []}\n"
    "trainer: {callbacks: {mine: {_target_: my.Old}}}",
    "experiment/focal.yaml": "# @package _global_\ndefaults: [slots, _self_]\n"
    "recipe: {loss: {_target_: my.Focal, gamma: 2}}",
    "site/cluster.yaml": "# @package _global_\nseed: 7",
    "site/desk.yaml": "# @package _global_\nseed: 8",
    "paths/fast.yaml": "scratch: /fast\nspare: 1",
    "paths/slow.yaml": "scratch: /slow",
}


@pytest.fixture
def mine(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def composed(mine, arguments):
    with hydra_loader() as loader:
        grid = Grid.of(loader, ["experiment=slots", *arguments.split()], True, mine)
        return [values_of(grid.compose(cell, 0).config) for cell in grid.cells()]


@pytest.mark.parametrize(
    "arguments",
    [
        "recipe.loss._target_=my.Focal +recipe.loss.gamma=2",
        "recipe.loss.gamma=2 recipe.loss._target_=my.Focal",
        "+recipe.loss._target_=my.Focal ++recipe.loss.gamma=2",
        "++recipe.loss._target_=my.Focal +recipe.loss={gamma:2}",
        "+recipe.loss.gamma=2 recipe.loss=my.Focal",
        "recipe.loss={_target_:my.Focal,gamma:2}",
        "~recipe.loss +recipe.loss={_target_:my.Focal} +recipe.loss={gamma:2}",
        "experiment=focal",
    ],
)
def test_a_mapping_takes_the_place_of_a_name_or_of_null(mine, arguments):
    assert composed(mine, arguments)[0]["recipe"]["loss"] == FOCAL
    if "recipe." in arguments:
        on_null = arguments.replace("recipe.loss", "model.backbone")
        assert composed(mine, on_null)[0]["model"]["backbone"] == FOCAL


def test_parts_are_swept_listed_and_deleted_and_trainer_flags_need_no_plus(mine):
    first, second = composed(
        mine,
        "recipe.loss=plain,{_target_:my.Focal,gamma:2} augment.extra=[{_target_:my.Blur}] "
        "~trainer.callbacks.mine trainer.callbacks.new._target_=my.New trainer.overfit_batches=2",
    )
    assert (first["recipe"]["loss"], second["recipe"]["loss"]) == ("plain", FOCAL)
    assert first["augment"]["extra"] == [{"_target_": "my.Blur"}]
    assert first["trainer"]["callbacks"] == {"new": {"_target_": "my.New"}}
    assert first["trainer"]["overfit_batches"] == 2


def test_the_listed_trainer_flags_are_lightnings():
    assert set(inspect.signature(Trainer).parameters) - set(TRAINER_FLAGS) == set()


def test_a_users_groups_are_chosen_swept_and_referred_to(mine):
    arguments = ["+site=cluster,desk", "+paths=fast,slow", "output_root=${paths.scratch}/out"]
    jobs = compose_launch([*arguments, "split.seed=${hydra:job.num}"], True, mine).jobs
    assert [(job.name, job.config.seed, job.config.output_root.parts[-2]) for job in jobs[1:3]] == [
        ("site=cluster,paths=slow", 7, "slow"),
        ("site=desk,paths=fast", 8, "fast"),
    ]
    assert [job.config.split.seed for job in jobs] == [0, 1, 2, 3]


def test_the_config_dir_and_a_search_path_count_together(mine, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    arguments = [f"hydra.searchpath=[file://{mine}]", "+site=desk"]
    assert compose_launch(arguments, False, other).jobs[0].config.seed == 8


def test_hydras_values_name_folders_and_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = (
        "hydra.sweep.dir=${hydra:runtime.cwd}/${now:%f}",
        "hydra.sweep.subdir=${hydra:job.override_dirname}",
    )
    named = ("hydra.job.name=trial", "tracking.experiment=${hydra:job.name}-${hydra:runtime.choices.scheme}")
    left_out = "hydra.job.config.override_dirname.exclude_keys=[tracking.experiment]"
    launch = compose_launch(["seed=1,2", "prior=uniform", *folders, *named, left_out], True)
    job = launch.jobs[1]
    assert (launch.folder.parent, job.subdir, job.name) == (tmp_path, "prior=uniform,seed=2", "trial,seed=2")
    assert job.config.tracking.experiment == "trial-irma"


def test_one_more_job_is_composed_from_single_values():
    job = compose_job(["recipe.lr=0.5", "seed=${hydra:job.num}"], ["recipe.lr"], 4)
    assert (job.name, job.config.seed) == ("recipe.lr=0.5", 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+paths=fast", "paths is not a setting, and no setting refers to it"),
        ("+paths=fast output_root=${paths.scratch} paths.spare=2", "No job of this launch uses paths.spare"),
        ("+site=clustr", "site/clustr"),
        ("recipe.schedule.gamma=2", r"write \+recipe.schedule.gamma=2"),
        ("~recipe.nothing", "no job of this launch has that to delete"),
        ("seed=${hydra:job.nmu}", "seed"),
        ("hydra.job.num=3", "hydra.job.num would have no effect: Hydra fills it in"),
        ("+hydra.job.colour=red", "hydra.job.colour is not one of Hydra's settings"),
        ("hydra.sweeper.max_batch_size=2", "max_batch_size would have no effect"),
        ("hydra.mode=RUN", "contradicts -m"),
        ("hydra.sweep.subdir=a/b", "direct subfolders"),
        ("seed=1,2 hydra.sweep.dir=${seed}", "hydra.sweep.dir differs"),
        ("output_root=${hydra:runtime.output_dir}", "not known yet"),
        ("hydra.job.env_copy=[NOT_SET_ANYWHERE]", "env_copy names NOT_SET_ANYWHERE"),
        ("+hydra.callbacks.x._target_=os.getcwd", "hydra.callbacks.x: os.getcwd is no class"),
    ],
)
def test_what_would_have_no_effect_is_refused_by_name(mine, arguments, message):
    with pytest.raises(IrmanetError, match=message):
        compose_launch(arguments.split(), True, mine)


def test_another_primary_config_is_refused_with_the_way_out(irmanet):
    assert "experiment=NAME" in irmanet("train", "--config-name", "ours", expect=1).err


def test_the_shown_config_takes_the_same_overrides(irmanet):
    shown = irmanet("train", "--cfg", "job", "--resolve", "trainer.profiler=${hydra:job.name}").out
    assert yaml.safe_load(shown)["trainer"]["profiler"] == "irmanet"


TYPOS = {
    "modle.name=x": "model.name",
    "recipe.lrr=1": "recipe.lr",
    "trainer.max_epoch=3": "trainer.max_epochs",
    "+trainer.max_epoch=3": "trainer.max_epochs",
    "++trainer.profiller=simple": "trainer.profiler",
    "+recipe.lrr=1": "recipe.lr",
    "+recipe.head={epoch:1}": "recipe.head.epochs",
    "+sed=1": "seed",
}
OTHER_MISTAKES = [
    "++x=1",
    "+seed.x=1",
    "~y",
    "scheme=anatomy",
    "seed=[1",
    "seed=${sed}",
    "trainer.max_epochs=abc",
]
REFUSING = """
import sys
from irmanet.cli import main
assert main(["check", sys.argv[1]]) == 0
for typo in sys.argv[2:]:
    assert main(["train", typo]) == 1, typo
    assert "torch" not in sys.modules, typo
"""


@pytest.mark.slow
def test_check_and_every_typo_load_no_torch(tmp_path, demo_table):
    command = [sys.executable, "-c", REFUSING, demo_table, *TYPOS, *OTHER_MISTAKES]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert re.findall(r"Did you mean (.*)\?", ended.stderr) == list(TYPOS.values())


def keys_of(annotation, prefix=""):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield from list(keys_of(field.annotation, f"{prefix}{name}.")) or [prefix + name]
    for member in get_args(annotation):
        yield from keys_of(member, prefix)


def test_every_setting_of_the_schemas_may_be_added_with_a_plus():
    keys = {key for schema in (RunConfig, *METHODS.values()) for key in keys_of(schema)}
    unknown = {key for key in keys if not any(within(key, name) for name in packaged_settings())}
    assert {key.partition(".")[0] for key in unknown} == {"continues", "method", "sources"}


def test_a_plus_adds_a_trainer_flag_and_a_plugins_argument():
    added = ["+trainer.log_every_n_steps=7", "+recipe.schedule.gamma=0.5", "recipe.schedule=exponential"]
    settings = compose_launch(added, False).jobs[0].config.flat()
    assert (settings["trainer.log_every_n_steps"], settings["recipe.schedule.gamma"]) == (7, 0.5)


def test_an_edited_packaged_config_is_read_again(tmp_path, monkeypatch):
    conf = shutil.copytree(CONF, tmp_path / "conf")
    for module in ("internals", "composer"):
        monkeypatch.setattr(f"irmanet.launch.hydra.{module}.CONF", conf)
    assert compose_launch([], False).jobs[0].config.data.images == 240
    (conf / "data/demo.yaml").write_text((conf / "data/demo.yaml").read_text().replace("240", "60"))
    assert compose_launch([], False).jobs[0].config.data.images == 60
