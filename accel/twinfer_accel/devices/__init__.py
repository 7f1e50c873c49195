"""Finding, repairing and opening OpenCL devices."""
