name: original
layers: [original]
field: false # Whether to crop to the exposed field and stretch its contrast, before the padding.
padding: squash # Or repeat, constant, noise; or a list, with one for each layer.
size: 235 # What a network sees. Inception makes a 6x6 map of it, for 60% of the work of its own 299.
working_size: null # The longer side that a file is first scaled down to. null is 512, or more if `size` needs it.
bits: 8 # 16 keeps the low bits of 10- to 16-bit files, and doubles the cache.
clahe_limit: 0.01 # In MATLAB's unit.
nlmeans_strength: 0.05
