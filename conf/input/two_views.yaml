# Two pictures of each radiograph, which model=discriminant looks at one by one.
defaults: [original, _self_]

name: two_views
layers: [original, original]
padding: [squash, constant]
