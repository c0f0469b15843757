# @package _global_
# The training of "Annotation of enhanced radiographs", for model=inception_v3 or inception_resnet_v2.
defaults:
  - override /recipe: slim
