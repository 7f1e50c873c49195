"""The value diff: each stored tensor against a bound derived from its own inputs."""

from twinfer_harness.diffs.values.judge import ValueJudge

__all__ = ["ValueJudge"]
