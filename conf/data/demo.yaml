# Synthetic radiographs of twelve codes.
name: demo
images: 240
seed: 0
skip_unreadable: false
