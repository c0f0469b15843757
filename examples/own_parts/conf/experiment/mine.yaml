# @package _global_
model:
  backbone:
    _target_: my_parts.SmallConvNet
    widths: [16, 32, 64]

input:
  size: 64

recipe:
  loss:
    _target_: my_parts.PolyLoss
    epsilon: 1.0
  schedule: cosine
  lr: 3e-3

trainer:
  max_epochs: 8
  callbacks:
    count:
      _target_: my_parts.CountImages
