"""Sums the products of dequantised operands as the integers that they were, as in a QDQ model.

The sums are exact, and are scaled once. That errs by at most six roundings of the terms' total
size, which the bound of a float sum covers from eight terms on. So nothing is declared.

An operator that only picks elements, between a dequantiser and its inverse, picks the bytes.
"""

from dataclasses import replace

import numpy as np

from twinfer.compiler.passes.draft import Draft
from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array

_ADD, _DIV, _MUL, _SUB = (ops.Elementwise(ops.Function[x]) for x in ("ADD", "DIV", "MUL", "SUB"))
_ROUND = ops.Elementwise(ops.Function.ROUND)
_FLOAT = np.dtype(np.float32)
_MOST_STEPS = 255
_TERMS = range(8, 2**31 // _MOST_STEPS**2)
_TOLERANCE = 2.0**-23
"""A weight and the largest of its row were each rounded once."""
_SAMPLED = 16
_MODERATE = 2.0**60
"""No scale beyond this or its inverse is folded, so that nothing overflows or is flushed."""


def sum_in_integers(network: Network) -> Network:
    """A copy, for a backend that fuses the scaling into the sum and so never stores the latter."""
    draft = Draft(network)
    for node in network.nodes:
        if node.outputs[0] in draft.producers or _picks_bytes(draft, network, node):
            continue
        if not _rewritten(draft, network, node):
            draft.add(node.op, node.inputs, node.outputs, node.origin)
    draft.close(network.outputs)
    return draft.network()


def _picks_bytes(draft: Draft, network: Network, node: Node) -> bool:
    op = node.op
    if isinstance(op, ops.Resize):
        picks = op.interpolation is ops.Interpolation.NEAREST and op.extrapolation is None
    else:
        picks = isinstance(op, ops.MaxPool | ops.Reorder | ops.Reshape | ops.Slice)
    if not picks or not (source := stored_bytes(network, node.inputs[0])):
        return False
    steps, scale, zero_point = source
    if not 1 / _MODERATE < scale < _MODERATE:
        return False
    quantizer: list[tuple[ops.Op, list[float]]] = [(_DIV, [scale]), (_ROUND, [])]
    quantizer += [(_ADD, [zero_point])] if zero_point else []
    last, origin = node, list(node.origin)
    for stage, numbers in *quantizer, (ops.Cast(network.types[steps].dtype), []):
        readers = network.readers[last.output]
        if len(readers) != 1 or last.output in network.output_tensors:
            return False
        last = readers[0]
        if last.op != stage or [_number(network, name) for name in last.inputs[1:]] != numbers:
            return False
        origin += last.origin
    draft.add(op, [steps], last.outputs, origin)
    return True


def _rewritten(draft: Draft, network: Network, node: Node) -> bool:
    op = node.op
    if not isinstance(op, ops.Conv | ops.MatMul):
        return False
    x, weights, *bias = node.inputs
    if not (network.constants.keys() >= {weights, *bias} and (source := stored_bytes(network, x))):
        return False
    steps, scale, zero_point = source
    found = whole_weights(op, network.constants[weights])
    if not found or found[0].size // found[1].size not in _TERMS:
        return False
    last, divisor = _divided(network, node)
    whole, gains = found[0], found[1] * scale / divisor
    if not ((np.abs(gains) > 1 / _MODERATE) & (np.abs(gains) < _MODERATE)).all():
        return False
    offsets = [(network.constants[name] / np.float64(divisor)).astype(_FLOAT) for name in bias]

    stages: list[tuple[ops.Op, list[Array]]] = [
        (replace(op, zero_point=zero_point), [whole]),
        (ops.Cast(_FLOAT), []),
        (_MUL, [gains.astype(_FLOAT)]),
        *((_ADD, [offset.reshape(gains.shape)]) for offset in offsets),
    ]
    for stage in stages:
        inputs = [steps, *(draft.constant(weights, array) for array in stage[1])]
        (declared,) = stage[0].result_types([draft.types[name] for name in inputs])
        steps = last.output if stage is stages[-1] else draft.inner(node.output, declared)
        draft.add(stage[0], inputs, [steps], (*node.origin, *last.origin))
    return True


def _number(network: Network, name: str) -> float | None:
    constant = network.constants.get(name)
    return constant.item() if constant is not None and constant.ndim == 0 else None


def _divided(network: Network, node: Node) -> tuple[Node, float]:
    """The division by a number that alone reads the sum, and that number. Else `node`, and 1."""
    readers = network.readers[node.output]
    if len(readers) == 1 and readers[0].op == _DIV and node.output not in network.output_tensors:
        number = _number(network, readers[0].inputs[1])
        if number is not None and 1 / _MODERATE < number < _MODERATE:
            return readers[0], number
    return node, 1.0


def stored_bytes(network: Network, x: str) -> tuple[str, float, int] | None:
    """The bytes, the scale and the zero point of which `x` is the float32 value."""
    numbers = []
    for op in _MUL, _SUB:
        node = network.producers.get(x)
        if node and node.op == op and (number := _number(network, node.inputs[1])) is not None:
            x = node.inputs[0]
            numbers.append(number)
        else:
            numbers.append(int(op == _MUL))
    cast, (scale, zero_point) = network.producers.get(x), numbers
    if cast is None or cast.op != ops.Cast(_FLOAT):
        return None
    dtype = network.types[cast.inputs[0]].dtype
    if dtype not in (np.int8, np.uint8) or zero_point % 1:
        return None
    fits = np.iinfo(dtype).min <= zero_point <= np.iinfo(dtype).max
    return (cast.inputs[0], scale, int(zero_point)) if fits else None


def whole_weights(op: ops.Conv | ops.MatMul, weights: Array) -> tuple[Array, Array] | None:
    """The weights as whole numbers, and each channel's step in a shape that suits the result."""
    is_matrix = isinstance(op, ops.MatMul)
    if not weights.size or (is_matrix and weights.ndim != 2):
        return None
    if not (found := _as_steps(weights.T if is_matrix else weights.reshape(len(weights), -1))):
        return None
    whole, steps = found
    if isinstance(op, ops.MatMul):
        return whole.T.copy(), steps
    along = op.layout.pack(1, -1, (1,) * len(op.window.kernel))
    return whole.reshape(weights.shape), steps.reshape(along)


def _as_steps(rows: Array) -> tuple[Array, Array] | None:
    """Whole numbers and a step for each row, if the rows are multiples of their steps."""
    peaks = np.abs(rows).max(axis=1).astype(np.float64)
    if not np.isfinite(peaks).all():
        return None
    steps = np.where(peaks == 0, 1.0, 0.0)
    for count in 127, *range(1, _MOST_STEPS + 1):
        (left,) = np.nonzero(steps == 0)
        for columns in slice(_SAMPLED), slice(None):
            multiples = rows[left, columns] / (peaks[left, None] / count)
            errors = np.abs(multiples - np.rint(multiples))
            left = left[(errors <= _TOLERANCE * np.abs(multiples)).all(axis=1)]
        steps[left] = peaks[left] / count
        if steps.all():
            whole = np.rint(rows / steps[:, None])
            return whole.astype(np.int8 if np.abs(whole).max() < 128 else np.int16), steps
    return None
