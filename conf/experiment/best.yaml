# @package _global_
# The recipe with the least cross-validated IRMA error. docs/reference/best-recipe.md explains it.
defaults:
  - override /model: discriminant
  - override /input: views

decode: least_error
prior: training

split:
  folds: 10
  refit: true
