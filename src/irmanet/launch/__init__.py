"""Jobs, sweeps, launchers and resuming."""

from irmanet.core import environment

environment.set_defaults(environment.TRAINING)
