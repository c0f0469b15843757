# @package _global_
# Only the head is trained, on cached features: seconds a job once the features exist.
defaults: [default@recipe, _self_]

recipe:
  name: frozen
  batch_size: 64

trainer:
  max_epochs: 0
