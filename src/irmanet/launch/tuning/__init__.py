"""A search with Optuna, which is only asked for values: the folders of the trials are its whole memory."""
