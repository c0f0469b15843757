# For faint, fine detail, down to a few grey levels of 4,096: the radiograph and its high-pass filtered copy.
defaults: [original, _self_]

name: highpass
layers: [original, highpass, highpass]
bits: 16
