# Three pictures of each radiograph, which model=discriminant looks at one by one.
defaults: [original, _self_]

name: views
layers: [original, original, clahe]
padding: [squash, constant, squash]
