"""A run's config and folder: finding, evaluating, comparing and removing runs, and their MLflow mirror."""

from irmanet.core import environment

environment.set_defaults(environment.TRAINING)
