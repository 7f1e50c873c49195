"""A runtime that computes in float32 and really rounds. It shares no arithmetic with the judge."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import ml_dtypes
import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import OPERATORS, evaluate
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

_BLOCK = 16
"""Tensor cores round a half-precision sum once for so many terms."""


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
    for block in _blocks(op, weights):
        total = _rounded(total + compute(op, x, block), arithmetic.sums)
    return np.asarray(total)


def _blocks(op: ops.Filter | ops.MatMul, weights: Array) -> Iterator[Array]:
    """The weights, with all but one block of each sum's terms set to zero."""
    shape = (weights.shape[-2], 1) if isinstance(op, ops.MatMul) else weights.shape[1:]
    blocks = np.arange(np.prod(shape)).reshape(shape) // _BLOCK
    for block in range(blocks.max(initial=0) + 1):
        yield np.where(blocks == block, weights, 0)
