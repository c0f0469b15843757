# @package _global_
# The recipe that errs least, at home and at other hospitals. docs/reference/best-recipe.md explains it.
defaults:
  - override /model: discriminant
  - override /input: two_views

decode: least_error
prior: training

split:
  folds: 10
  refit: true
