"""What touches the world: front ends, devices, workers, the cache, the API and the command line."""
