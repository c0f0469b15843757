defaults: [original, _self_]

name: padded
padding: repeat
