# @package _global_
# The annotation paper's training, with TF-Slim's defaults for what it leaves unsaid.
recipe:
  name: slim
  head: { cached: false, epochs: 0, steps: 1000, lr: 0.01, schedule: constant, lr_scale: 1.0 }
  head_only: false
  loss: cross_entropy
  optimiser: rmsprop
  lr: 0.01
  schedule: exponential
  layer_decay: 1.0
  freeze: 0
  lora_rank: 0
  ema: 0.0
  weight_decay: 4e-5
  batch_size: 32
  label_smoothing: 0.0
  mixup: 0.0
  cutmix: 0.0
  balance: 0.0
  hierarchy: 0.0
  mirror: false
  auxiliary_loss: 0.4
  grid: 1
  batch_norm: false
  dropout: 0.2
  centre: 0.875

input:
  size: 299

augment:
  rotation: 0
  shift: 0.0
  zoom: 0.0
  brightness: 0.1255 # 32 of 255.
  saturation: 0.5
  crop: 0.9
  flip: true

split:
  validation: 0

trainer:
  max_steps: 10000
