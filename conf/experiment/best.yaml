# @package _global_
# The recipe for few labels and for other hospitals. docs/reference/best-recipe.md explains it.
defaults:
  - override /model: discriminant

prior: training
decode: least_error

split:
  folds: 10
  refit: true
