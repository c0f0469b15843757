"""Runs the checks of ``irmanet train`` without training, and without composing a config for each variant."""

from irmanet.launch.hydra.composing import compose_launch
from irmanet.launch.preflight import Preflight


def composed(*overrides):
    (job,) = compose_launch(overrides, multirun=False).jobs
    return job.config


def check(config, changes=()):
    """Check a new job in the working folder, with other values for some dotted keys. Return its data."""
    return Preflight().check(config.changed({"output_root": "outputs", **dict(changes)}).with_sources())
