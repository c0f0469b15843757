# Every trial trains to its end.
_target_: optuna.pruners.NopPruner
