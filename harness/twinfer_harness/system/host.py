"""Faults of the host, which are not the device's."""

from twinfer.errors import ArgumentError


def too_large(error: MemoryError) -> ArgumentError:
    return ArgumentError(f"the model needs more memory than this machine has. {error}".strip())
