method: forest
height: 480 # Taller images are scaled down to this.
bin_sizes: [4, 6, 8, 10] # Dense SIFT's scales, in pixels.
step: 4
words: 1000
descriptors: 100000 # Sampled to find the words.
search_dimensions: 64 # Descriptors are compared in this many principal directions; null is exact.
grid: 2
components: 100
trees: 1000
