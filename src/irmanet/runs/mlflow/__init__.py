"""The MLflow mirror of runs: tracking, artifacts, the embedded store, the UI and removal."""

from irmanet.core import environment

environment.set_defaults(environment.MLFLOW)
