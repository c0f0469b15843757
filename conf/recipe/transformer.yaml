# @package _global_
# For vision transformers, which forget what they know at the rates that suit convolutional networks.
defaults: [default@recipe, _self_]

recipe:
  name: transformer
  head: { lr_scale: 5.0 }
  lr: 1.2e-4
  layer_decay: 0.8
  freeze: 3
  hierarchy: 1.0
  mirror: auto

augment:
  rotation: 12
  zoom: 0.2
  brightness: 0.15
  contrast: 0.3

decode: least_error
prior: training
