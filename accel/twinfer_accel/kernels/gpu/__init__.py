"""Schedules for GPUs: work-groups and local memory, in portable OpenCL C 1.2."""
