"""A runtime that computes in float32 and really rounds. It shares no arithmetic with the judge."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import ml_dtypes
import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import OPERATORS, evaluate
from twinfer.numpy_backend.operators.windows import channels_last, in_layout, taps
from twinfer_harness.results.arithmetic import (
    BRAIN_FLOAT,
    HALF,
    SINGLE,
    TENSOR_FLOAT,
    Arithmetic,
    Format,
)

Tampering: TypeAlias = Callable[[Node, Sequence[Array], Array], Array]
"""Takes a node, its operands and its result, and gives the result that is stored."""


@np.errstate(all="ignore")
def imitate(
    network: Network,
    inputs: Mapping[str, Array],
    arithmetic: Arithmetic,
    tamper: Tampering = lambda node, operands, y: y,
) -> dict[str, Array]:
    """Every tensor of the network."""
    given = {**network.constants, **inputs}
    values = {name: _rounded(x, arithmetic.stores) for name, x in given.items()}
    for node in network.nodes:
        operands = [values[name] for name in node.inputs]
        if isinstance(node.op, ops.Filter | ops.MatMul) and operands[0].dtype == np.float32:
            results: Sequence[Array] = [_products(node.op, operands, arithmetic)]
        elif isinstance(node.op, ops.Reduce) and arithmetic.sums == HALF:
            results = [_reduced_in_half(node.op, operands[0])]
        else:
            results = evaluate(node.op, operands)
        for name, y in zip(node.outputs, results):
            values[name] = _rounded(tamper(node, operands, y), arithmetic.stores)
    return values


def _rounded(x: Array, format_: Format) -> Array:
    if x.dtype != np.float32 or format_ == SINGLE:
        return x
    if format_ == TENSOR_FLOAT:
        fraction, exponent = np.frexp(x)
        return np.asarray(np.ldexp(fraction.astype(np.float16).astype(np.float32), exponent))
    return x.astype({HALF: np.float16, BRAIN_FLOAT: ml_dtypes.bfloat16}[format_]).astype(np.float32)


def _products(
    op: ops.Filter | ops.MatMul, operands: Sequence[Array], arithmetic: Arithmetic
) -> Array:
    x, weights = (_rounded(factor, arithmetic.factors) for factor in operands[:2])
    compute = OPERATORS[type(op)]
    if arithmetic.sums == SINGLE:
        return np.asarray(compute(op, x, weights, *operands[2:]))
    total = compute(op, x, np.zeros_like(weights), *operands[2:])
    for term in _terms(op, x, weights):
        total = _rounded(total + term, HALF)
    return np.asarray(total)


def _terms(op: ops.Filter | ops.MatMul, x: Array, weights: Array) -> Iterator[Array]:
    """The first term of every sum, then the second, and so on."""
    if isinstance(op, ops.MatMul):
        yield from (x[..., k, None] * weights[..., k, None, :] for k in range(x.shape[-1]))
    elif isinstance(op, ops.Conv) and op.groups == 1:
        for tap, under in taps(op.window, channels_last(x, op.layout)):
            for k, filters in enumerate(weights.T[tap[::-1]]):
                yield in_layout(under[..., k, None] * filters, op.layout)
    else:
        for index in np.ndindex(weights.shape[1:]):
            one = np.zeros_like(weights)
            one[:, *index] = weights[:, *index]
            yield OPERATORS[type(op)](op, x, one)


def _reduced_in_half(op: ops.Reduce, x: Array) -> Array:
    (y,) = evaluate(op, [x])
    if op.reduction is not ops.Reduction.MEAN:
        return y
    terms = np.moveaxis(x, op.axes, range(len(op.axes))).reshape(-1, *y.shape)
    return np.asarray(np.cumsum(terms, 0, np.float16)[-1].astype(np.float32) / len(terms))
