# @package _global_
# For ResNets and similar convolutional networks. The other two families' recipes start from this one.
defaults: [default@recipe, _self_]

recipe:
  name: resnet
  head: { epochs: 2, steps: 60 }
  lr: 1e-3
  hierarchy: 1.0
  mirror: auto

augment:
  rotation: 12
  zoom: 0.2
  brightness: 0.15
  contrast: 0.3

decode: least_error
prior: training
