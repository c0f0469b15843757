name: directional
