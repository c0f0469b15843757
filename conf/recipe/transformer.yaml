# @package _global_
# For vision transformers, which forget what they know at the rates that suit convolutional networks.
defaults: [resnet, _self_]

recipe:
  name: transformer
  head: { epochs: 10, steps: 100, lr_scale: 5.0 }
  lr: 1.2e-4
  layer_decay: 0.8
  freeze: 3
