"""Lightning's Trainer, checkpoints and stop signals."""
