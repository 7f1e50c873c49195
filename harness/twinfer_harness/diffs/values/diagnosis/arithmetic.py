"""Other arithmetic that would give what the device holds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Node
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.diffs.values.comparison import compare
from twinfer_harness.diffs.values.diagnosis.failure import Failure
from twinfer_harness.diffs.values.estimate import Context
from twinfer_harness.diffs.values.float32 import finite_part
from twinfer_harness.diffs.values.half import to_half
from twinfer_harness.diffs.values.independence import RMS_LIMIT
from twinfer_harness.diffs.values.roundings import ANOTHER_RULE, rule_behind
from twinfer_harness.results.arithmetic import HALF

_HALF_NOISE = 32 * HALF.unit
"""The most RMS(error) / RMS(signal) that is put down to half precision."""
_FEWEST = 8
"""With fewer elements than this, values that half precision holds could be chance."""


def other_rounding(failure: Failure) -> str:
    rule = rule_behind(failure.piece, failure.known, failure.got)
    return f"{ANOTHER_RULE}: {rule}" if rule else ""


def off_by_one(failure: Failure) -> str:
    if failure.got.dtype.kind not in "iu":
        return ""
    got, value = failure.got[failure.wrong], failure.estimate.value[failure.wrong]
    return "off by one" if (np.maximum(got, value) - np.minimum(got, value) == 1).all() else ""


def overflow(failure: Failure) -> str:
    got, value = failure.got[failure.wrong], failure.estimate.value[failure.wrong]
    if got.dtype.kind != "f":
        return "overflow: integers wrap where they should saturate" if _wraps(failure) else ""
    if not np.isfinite(value).all():
        return ""
    if np.isinf(got).all():
        return "overflow: infinite where the exact result is finite"
    is_held = (np.abs(got) == np.finfo(np.float16).max) & (np.abs(value) >= HALF.overflow)
    return "overflow: held at 65,504, the limit of half precision" if is_held.all() else ""


def half_precision(failure: Failure) -> str:
    got, value = failure.got, failure.estimate.value
    if failure.is_sampled or got.dtype != np.float32 or not np.isfinite(got[failure.wrong]).all():
        return ""
    error = finite_part(np.subtract(got, value, dtype=np.float64))
    if np.linalg.norm(error) > _HALF_NOISE * np.linalg.norm(finite_part(value).astype(np.float64)):
        return ""
    if failure.piece.stored_as is None and np.array_equal(to_half(got), got, equal_nan=True):
        finer = np.count_nonzero(failure.wrong & (to_half(value) != value))
        if finer >= max(_FEWEST, failure.count / 2):
            return "half-precision arithmetic: every result is a float16 value"
    floats = {name for name in failure.piece.sources if failure.known[name].dtype == np.float32}
    inputs = floats - set(failure.piece.network.constants)
    products = (n for n in failure.piece.nodes if isinstance(n.op, ops.Filter | ops.MatMul))
    weights = (floats - inputs) & {node.inputs[1] for node in products}
    choices = {
        frozenset(floats): "inputs and constants",
        frozenset(inputs | weights): "inputs and weights",
        frozenset(weights): "weights",
        frozenset(inputs): "inputs",
    }
    for names, which in reversed(choices.items()):
        if names and _fits_with_halves(failure, names):
            return f"half-precision arithmetic: the {which} were rounded to half"
    return ""


def _fits_with_halves(failure: Failure, names: frozenset[str]) -> bool:
    halves = {name: to_half(failure.known[name]).astype(np.float32) for name in names}
    if all(np.array_equal(half, failure.known[name]) for name, half in halves.items()):
        return False
    estimate = failure.piece.evaluate({**failure.known, **halves}, Context())
    found, before = compare(failure.got, estimate), compare(failure.got, failure.estimate)
    is_closer = found.rms_ratio <= min(RMS_LIMIT, before.rms_ratio / 2)
    return is_closer and not found.failures and not found.unbounded


def _wraps(failure: Failure) -> bool:
    """Whether the result is that of the piece without its clamps to the range of its type."""

    def unclamped(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        op = node.op
        if isinstance(op, ops.Elementwise) and op.function is ops.Function.CLAMP:
            (low, high), limits = op.parameters, np.iinfo(failure.got.dtype)
            ends = (-np.inf if low == limits.min else low, np.inf if high == limits.max else high)
            op = replace(op, parameters=ends)
        return evaluate(op, operands)

    if failure.got.dtype.kind == "b":
        return False
    return np.array_equal(failure.piece.run(failure.known, unclamped), failure.got)
