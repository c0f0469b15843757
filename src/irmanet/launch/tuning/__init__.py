"""Hyperparameter tuning. Optuna only proposes values, and the trials' folders hold all state."""
