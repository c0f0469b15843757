# @package _global_
defaults: [raw@features, _self_]

model:
  reduction: 50
