"""From a radiograph to a network's input, and the cache of those inputs."""
