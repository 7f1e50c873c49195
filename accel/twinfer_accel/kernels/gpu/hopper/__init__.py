"""Products on the warpgroup instructions of NVIDIA's Hopper GPUs."""
