"""Finds a sum of repeated terms that a model spells out, with a node for each addition."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer_harness.diffs.values.estimate import Estimate

_HARMLESS = 4
"""n equal roundings have an RMS ratio of √(n / 3), which is below the limit up to this n."""


class Addends:
    """Counts how often one piece adds each array."""

    def __init__(self) -> None:
        self._counts: Counter[bytes] = Counter()

    def recur(self, op: ops.Op, operands: Sequence[Estimate]) -> bool:
        """Whether `op` adds a non-zero term so often that its equal roundings sway the RMS test."""
        if not isinstance(op, ops.Elementwise) or op.function not in (Function.ADD, Function.SUB):
            return False
        terms = (x.value for x in operands if x.value.dtype.kind == "f" and x.value.any())
        digests = {hashlib.sha256(term.tobytes()).digest() for term in terms}
        self._counts.update(digests)
        return any(self._counts[digest] > _HARMLESS for digest in digests)
