# @package _global_
# What model=inception_v3 and inception_resnet_v2 train with. Its rate is too high for most other networks.
defaults: [default@recipe, _self_]

recipe:
  name: inception
  head: { epochs: 2, steps: 60 }
  lr: 6e-4
  hierarchy: 1.0
  mirror: auto

augment:
  rotation: 12
  zoom: 0.2
  brightness: 0.15
  contrast: 0.3

decode: least_error
prior: training
