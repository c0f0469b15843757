defaults: [radon, _self_]

angles: 10
