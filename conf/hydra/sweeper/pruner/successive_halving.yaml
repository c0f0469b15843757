# At 20%, 40% and 80% of its training, a trial goes on only if it is in the better half of those that got there.
_target_: optuna.pruners.SuccessiveHalvingPruner
min_resource: 20 # In percent of a trial's training.
reduction_factor: 2
