name: radon
size: 256
angles: 16
