"""Runs compiled kernels: workloads, launches, transfers and replays."""
