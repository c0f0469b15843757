"""All of Lightning: the modules, the DataModule, the Trainer, its callbacks and checkpoints, and stages."""
