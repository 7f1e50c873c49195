"""Products of halves on the warpgroup instructions of NVIDIA's Hopper GPUs."""
