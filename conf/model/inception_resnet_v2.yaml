# @package _global_
defaults:
  - override /recipe: inception

model:
  method: finetuning
  name: inception_resnet_v2.tf_in1k
  pretrained: true
  args: {}
  backbone: null
  init: null
  allow_overlap: false
  module: null
