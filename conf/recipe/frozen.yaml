# Only the head is trained, on cached features: seconds a job once the features exist.
defaults: [default, _self_]

name: frozen
head_only: true
batch_size: 64
