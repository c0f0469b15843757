# @package _global_
defaults:
  - override /input: field

model:
  method: discriminant
  name: vit_small_patch14_dinov2.lvd142m # Any of timm.list_models(). It stays frozen.
  pretrained: true
  args: {} # For timm.create_model.
  backbone: null # A `_target_` of your own, which overrides name and taps.
  init: null # A run or a file of weights to use.
  allow_overlap: false # Whether that run may have seen the test and validation images.
  taps: [5, 7] # The blocks or stages whose maps are pooled, counted from 0; null takes the last map.
  grid: 2 # Pool each map to grid x grid cells, which keeps coarse position.
  mirror: true # Also learn from mirror images, under their own codes: a left hand becomes a right one.
  rank: 1024 # The most directions of variation within classes that the metric shrinks; 0 learns none.
  shrinkage: 0.1 # Higher values shrink them less.
  hierarchy: 0.25 # How much a class learns from each node that it shares with others; 0 is nothing.
  doubt: 4 # How many images a class needs before it trusts them as much as its relatives.
  variants: 4 # How many augmented copies of each training image are learnt from. Together they count as one image.
  upright: true # Whether to correct images that are rotated by quarter turns, or inverted.

input:
  size: 168
