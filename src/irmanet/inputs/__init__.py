"""From a radiograph to a network's input, the cache of those, and the one DataModule."""
