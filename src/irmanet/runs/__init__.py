"""A run's folder, and what is written into it."""

from irmanet import environment

environment.set_defaults(environment.TRAINING)
