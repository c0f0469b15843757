# Fine-tuning on the whole code, every level of its four axes, and mirror images.
defaults: [default, _self_]

name: hierarchical
hierarchy: 1.0
mirror: true
