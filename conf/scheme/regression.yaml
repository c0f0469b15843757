# A number, such as an age or a length. The model predicts it with a 90% interval.
name: regression
column: ???
bins: 32 # The model gives a probability to each of up to this many values, and predicts their mean.
zoom: false # Whether augmentation may zoom and crop, which makes the label of a length wrong.
