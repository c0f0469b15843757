defaults: [original, _self_]

name: clahe
layers: [clahe]
