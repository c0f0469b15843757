defaults: [original, _self_]

name: padded_layered
layers: [original, nlmeans, clahe]
padding: repeat
