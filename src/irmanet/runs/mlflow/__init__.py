"""The MLflow mirror of runs: tracking, artifacts, the embedded store and the UI."""

from irmanet.core import environment

environment.set_defaults(environment.MLFLOW)
