"""Other runtimes, for `check` and `bench` alike. Each takes a model file and gives its outputs."""

from twinfer_harness.runtimes.base import Request, RunError, Runtime, Session

__all__ = ["Request", "RunError", "Runtime", "Session"]
