# Synthetic radiographs of twelve codes.
name: demo
images: 240
seed: 0
skip_unreadable: false
unlabelled: null # A folder, table or list of images without labels, which experiment=best adapts to.
