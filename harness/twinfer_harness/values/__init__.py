"""The value diff: each stored tensor against a bound derived from its own inputs."""

from twinfer_harness.values.judge import ValueJudge
from twinfer_harness.values.judgement import Element, Judgement

__all__ = ["Element", "Judgement", "ValueJudge"]
