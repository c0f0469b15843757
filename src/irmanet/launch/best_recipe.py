"""The settings of ``experiment=best``, composed as for training, for ``audit`` and ``suggest``."""

from pathlib import Path

from irmanet.archive.curation.archive import Recipe
from irmanet.launch.hydra.composing import compose_launch
from irmanet.methods.discriminant import Discriminant

OVERRIDES = ("experiment=best",)


def best_recipe(output_root: Path) -> Recipe:
    (job,) = compose_launch(OVERRIDES, multirun=False).jobs
    config = job.config.model_copy(update={"output_root": output_root})
    assert isinstance(config.method, Discriminant)
    return Recipe(config.method, config.seed, config.read_reduced, config.trainer.device, config.cache_root)
