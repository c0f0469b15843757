"""Jobs, sweeps, launchers and resuming."""

from irmanet import environment

environment.set_defaults(environment.TRAINING)
