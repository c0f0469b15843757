# How a pretrained network is fine-tuned. trainer.max_epochs is the length of the second phase.
name: default
head: # The first phase trains only the new head,
  cached: true # on the backbone's features of unchanged images, which all schemes share.
  epochs: 10
  steps: 100 # Whichever is longer.
  lr: 2e-4
  schedule: one_cycle
head_only: false # Whether to leave out the second phase, which trains everything.
# The loss, the optimiser and the schedules also take a `_target_`: see docs/how-to/own-parts.md.
loss: cross_entropy # Or focal, or weighted by the inverse of each class's count.
optimiser: adamw # Or sgd, or rmsprop as in TensorFlow.
lr: 2e-4
schedule: one_cycle # Or cosine, constant, or exponential: times 0.94 every two epochs.
weight_decay: 0.02
batch_size: 16
label_smoothing: 0.2 # Spread over the codes that are near in the hierarchy.
balance: 0.5 # Logit adjustment: 0 keeps the training images' class prior, and 1 takes it out.
hierarchy: 0.0 # The weight of a loss on every level of every axis.
# Also train on mirror images, under their own codes: a left hand becomes a right one.
mirror: false # auto does so unless augment.flip is on, or only cached features are trained on.
auxiliary_loss: 0.0 # The weight of Inception's second classifier.
grid: 2 # Pool the last feature map to grid x grid cells, which keeps coarse position.
batch_norm: true # Before the head.
dropout: 0.2
centre: 1.0 # The share of each side that evaluation sees.
