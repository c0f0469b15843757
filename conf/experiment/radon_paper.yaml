# @package _global_
# The best setting of "Learning Autoencoded Radon Projections".
defaults:
  - override /model: autoencoder
  - override /features: radon16
  - override /scheme: irma2005

model:
  max_width: null

split:
  folds: 10
