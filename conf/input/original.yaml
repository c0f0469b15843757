name: original
layers: [original]
field: false # Whether to crop to the exposed field and stretch its contrast, before the padding.
padding: squash # Or repeat, constant, noise; or a list, with one for each layer.
size: 235 # What a network sees. Inception makes a 6x6 map of it, for 60% of the work of its own 299.
clahe_limit: 0.01 # In MATLAB's unit.
nlmeans_strength: 0.05
