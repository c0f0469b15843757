# @package _global_
# What model=inception_v3 and inception_resnet_v2 train with.
defaults: [resnet, _self_]

recipe:
  name: inception
  lr: 6e-4
  layer_decay: 0.85
