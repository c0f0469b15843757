# @package _global_
# The 90 cells of Tables 1 to 3 in "Annotation of enhanced radiographs". Without a GPU, add recipe=frozen.
defaults:
  - override /recipe: slim

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: forest,inception_v3,inception_resnet_v2
      input: original,clahe,nlmeans,layered,padded,padded_layered
      scheme: technical,directional,anatomical,biological,irma
