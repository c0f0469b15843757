# How a pretrained network is fine-tuned. trainer.max_epochs is the length of the second phase.
name: default
head: # The first phase trains only the new head,
  cached: true # on the backbone's features of unchanged images, which all schemes share.
  epochs: 10
  steps: 100 # Whichever is longer.
  lr: 2e-4
  schedule: one_cycle
  lr_scale: 1.0 # In the second phase, the head's rate is this multiple of recipe.lr.
head_only: false # Whether to leave out the second phase, which trains everything.
# The loss, the optimiser and the schedules also take a `_target_`: see docs/how-to/own-parts.md.
loss: cross_entropy # Or focal, or weighted by the inverse of each class's count.
optimiser: adamw # Or sgd, or rmsprop as in TensorFlow.
lr: 2e-4 # Or auto: a range test chooses it before the second phase.
schedule: one_cycle # Or cosine, constant, or exponential: times 0.94 every two epochs.
layer_decay: 1.0 # Each layer's rate as a share of the next one's. The top layer's is lr.
freeze: 0 # How many of the first blocks or stages stay frozen, together with the stem.
lora_rank: 0 # Above 0, the backbone learns only changes of this rank (LoRA).
ema: 0.0 # The decay of a moving average of the weights, which is validated and saved; 0 keeps none.
weight_decay: 0.02
batch_size: 16
label_smoothing: 0.2 # Spread over the codes that are near in the hierarchy.
mixup: 0.0 # The alpha of mixup, which blends two images and their targets; 0 is off.
cutmix: 0.0 # The alpha of CutMix, which pastes a part of one image into another; 0 is off.
balance: 0.5 # Logit adjustment: 0 keeps the training images' class prior, and 1 takes it out.
hierarchy: 0.0 # The weight of a loss on every level of every axis.
# Also train on mirror images, under their own codes: a left hand becomes a right one.
mirror: false # auto does so unless augment.flip is on, or only cached features are trained on.
auxiliary_loss: 0.0 # The weight of Inception's second classifier.
grid: 2 # Pool the last feature map to grid x grid cells, which keeps coarse position.
batch_norm: true # Before the head.
dropout: 0.2
centre: 1.0 # The share of each side that evaluation sees.
