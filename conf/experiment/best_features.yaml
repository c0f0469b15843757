# @package _global_
# The counterpart of `best` for a table of features, which you name with features.file=FILE.
defaults:
  - override /model: autoencoder
  - override /features: precomputed

model:
  reduction: 0
  hidden: [512, 256]
  noise: 0.6
  dropout: 0.0
  label_smoothing: 0.0
  batch_size: 128
  mlp: { lr: 3e-3, schedule: one_cycle, weight_decay: 0.3, patience: null }

trainer:
  max_epochs: 40

decode: least_error
prior: training

split:
  folds: 5
  refit: true
