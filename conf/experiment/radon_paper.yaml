# @package _global_
# The best setting of "Learning Autoencoded Radon Projections".
defaults:
  - override /model: autoencoder
  - override /features: radon16
  - override /scheme: irma2005

model:
  max_width: null
  batch_size: 256 # With 50 million weights, a smaller batch spends its time moving them.

split:
  folds: 10
