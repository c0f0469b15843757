# @package _global_
# The 40 cells of Table I in "Learning Autoencoded Radon Projections". The paper has split.folds=10.
defaults:
  - override /model: autoencoder
  - override /scheme: irma2005

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      features: radon8,radon10,radon16,radon20,hog4,hog8,hog10,hog16,raw25,raw50
      features.size: 32,64,128,256
