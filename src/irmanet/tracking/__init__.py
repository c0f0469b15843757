"""All that knows MLflow."""

from irmanet import environment

environment.set_defaults(environment.MLFLOW)
