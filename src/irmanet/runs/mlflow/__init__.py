"""All that knows MLflow."""

from irmanet.core import environment

environment.set_defaults(environment.MLFLOW)
