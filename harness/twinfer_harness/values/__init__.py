"""The value diff: each stored tensor against a bound derived from its own inputs."""

from twinfer_harness.values.judge import ValueJudge
from twinfer_harness.values.judgement import HALF_STORAGE, HALF_WEIGHTS, Element, Judgement

__all__ = ["HALF_STORAGE", "HALF_WEIGHTS", "Element", "Judgement", "ValueJudge"]
