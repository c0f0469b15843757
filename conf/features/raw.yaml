name: raw
size: 64
