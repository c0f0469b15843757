# @package _global_
model:
  method: finetuning
  name: resnet18.a1_in1k # Any of timm.list_models(), with or without a tag for its weights.
  pretrained: true

input:
  size: null # The size that the network was pretrained on.
