"""Config composition with Hydra, and the code that replaces Hydra's runtime."""
