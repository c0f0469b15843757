defaults: [original, _self_]

name: nlmeans
layers: [nlmeans]
