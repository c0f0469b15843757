defaults: [original, _self_]

name: layered
layers: [original, nlmeans, clahe]
