# Stops a trial whose best trainer.monitor so far is behind the median of the good trials at the same point.
_target_: optuna.pruners.MedianPruner
n_startup_trials: 3 # Trials that must have finished before any is pruned.
n_warmup_steps: 20 # In percent of a trial's training, which is judged at every 5%.
best_share: 0.5 # The good trials: this share of the finished ones, by hydra.sweeper.metric. 1 takes all.
