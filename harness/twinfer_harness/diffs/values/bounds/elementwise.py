"""Chooses the rule for an elementwise function."""

from collections.abc import Callable

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.ops.elementwise import COMPARISONS
from twinfer_harness.diffs.values.bounds import affine, choices, discrete, functions
from twinfer_harness.diffs.values.estimate import Context, Estimate, NoBoundError

FUNCTION_RULES: dict[Function, Callable[..., Estimate]] = {
    Function.FLOOR: discrete.to_whole,
    Function.ROUND: discrete.to_whole,
    Function.ROUND_FLOAT: discrete.round_float,
    Function.FMOD: discrete.remainder,
    Function.WHERE: choices.where,
    Function.FAKE_QUANTIZE: discrete.fake_quantize,
}
FUNCTION_RULES.update(dict.fromkeys(COMPARISONS, discrete.comparison))
FUNCTION_RULES.update(dict.fromkeys(functions.CONTINUOUS, functions.continuous))


def elementwise(op: ops.Elementwise, context: Context, *operands: Estimate) -> Estimate:
    if op.function not in FUNCTION_RULES:
        raise NoBoundError(f"the harness has no bound for {op.label}")
    if len(operands) == 2 and (found := affine.as_affine(op.function, *operands)):
        return affine.fold(*found, context)
    return FUNCTION_RULES[op.function](op, context, *operands)
