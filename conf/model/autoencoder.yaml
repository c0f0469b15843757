# @package _global_
model:
  method: autoencoder
  reduction: 25 # One hidden layer of 75% of the input; 50 adds a second of 50%; 0 leaves only the MLP.
  max_width: 1024 # Caps the first hidden layer; null for no cap.
  hidden: [512] # The MLP's layers.
  activation: relu # Or sigmoid, tanh.
  dropout: 0.2
  noise: 0.0 # The deviation of Gaussian noise on the MLP's input in training.
  label_smoothing: 0.1
  batch_size: 64
  augmented_copies: 0 # Of each training image, changed as `augment` says.
  fine_tune: false # Afterwards train the encoder and the MLP as one, with `joint`.
  autoencoder: { lr: 3e-4, schedule: constant, weight_decay: 0.0, patience: 5 }
  mlp: { lr: 1e-3, schedule: constant, weight_decay: 0.01, patience: 10 }
  joint: { lr: 1e-4, schedule: constant, weight_decay: 0.01, patience: 5 }
  module: null # A `_target_` for your subclass of Autoencoder or MLPHead: see docs/how-to/lightning.md.

retrieval:
  distance: euclidean

trainer:
  max_epochs: 60 # For each stage, unless it stops early.
  max_steps: null
