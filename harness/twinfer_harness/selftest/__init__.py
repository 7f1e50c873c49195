"""Plants faults in the OpenCL twin, and measures how many of them the checker finds."""
