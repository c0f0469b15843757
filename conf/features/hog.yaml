name: hog
size: 64
orientations: 8
cells: 8 # Along each side.
