# The exposed field: the radiograph without collimation and blank borders, with its contrast stretched.
defaults: [original, _self_]

name: field
field: true
padding: constant
