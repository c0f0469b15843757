# Tuning: each trial's values are chosen by how the earlier ones did on the validation images.
defaults:
  - sampler: tpe
  - pruner: none
  - _self_

_target_: optuna
n_trials: 20 # In all, with those that the folder holds already.
metric: null # A val/, cv_mean/val/ or logged/ name. null: the IRMA error where there is one, else accuracy.
direction: null # minimize or maximize. It follows from the metric, unless your code logs that.
n_jobs: null # Trials launched at one time. null: as many as the launcher runs, and 4 on Slurm.
params: null # The space, as in recipe.lr: tag(log,interval(1e-5,1e-2)). The command line adds to it.
