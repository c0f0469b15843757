"""Composing, checking and migrating configs."""

from irmanet import environment

environment.set_defaults(environment.TRAINING)
