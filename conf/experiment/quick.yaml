# @package _global_
# A small network on small images, to see everything work within a minute or two.
defaults:
  - override /model: timm

input:
  size: 96

trainer:
  max_epochs: 3
