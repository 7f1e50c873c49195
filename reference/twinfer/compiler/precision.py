"""Which tensors of a float32 network are stored in 16 bits, under a precision that has them."""

from collections.abc import Iterable

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array

LARGEST_HALF = 65504.0
_LARGE = 1000.0
"""From here up, half's steps are ½ or more: a mask of that size would swallow the scores."""
_MIXING = (ops.Filter, ops.MatMul, ops.Recur, ops.Softmax, ops.Normalize)
_ADD, _MUL = ops.Elementwise(ops.Function.ADD), ops.Elementwise(ops.Function.MUL)
_EXP = ops.Elementwise(ops.Function.EXP)


def stored_as_half(network: Network) -> set[str]:
    """Every computed float32 tensor, but for those that must keep their type.

    These are the outputs, the tensors that cross between backends, the squares of a norm, the
    states of a loop, and those that may carry an attention mask: a large constant flows into them
    unmixed, or an input does on its way to a softmax.
    """
    kept = {*network.outputs.values(), *_summed_squares(network)}
    large = [name for name, value in network.constants.items() if _is_large(value)]
    large += [node.output for node in network.nodes if _pads_with_a_large_value(node)]
    given = [name for name in network.inputs if network.types[name].dtype.kind == "f"]
    kept |= _unmixed_from(network, large)
    kept |= _unmixed_from(network, given) & _unmixed_into_exponents(network)
    for node in network.nodes:
        if isinstance(node.op, ops.Transfer):
            kept.update(node.inputs, node.outputs)
        elif isinstance(node.op, ops.Recur):
            kept.update(node.outputs)
    floats = {name for name in network.producers if network.types[name].dtype == np.float32}
    for node in reversed(network.nodes):
        # A window has the type of its root.
        if isinstance(node.op, ops.Split) and not kept.isdisjoint(node.outputs):
            kept.update(node.inputs)
        if isinstance(node.op, ops.Concat) and not kept.isdisjoint(node.inputs):
            kept.update(node.outputs)
    return floats - kept


def _summed_squares(network: Network) -> set[str]:
    """Squares that are summed, their sums, and those plus ε: half overflows at 256²."""
    found: set[str] = set()
    for node in network.nodes:
        if node.op == _MUL and node.inputs[0] == node.inputs[1]:
            sums = [x.output for x in network.readers[node.output] if isinstance(x.op, ops.Reduce)]
            readers = (reader for name in sums for reader in network.readers[name])
            shifted = [x.output for x in readers if x.op == _ADD]
            found.update(sums and node.outputs, sums, shifted)
    return found


def _unmixed_from(network: Network, sources: Iterable[str]) -> set[str]:
    """`sources`, and the tensors that they reach through no product, norm or exponential."""
    reached = set(sources)
    for node in network.nodes:
        mixes = isinstance(node.op, _MIXING) or node.op == _EXP
        if not mixes and not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def _unmixed_into_exponents(network: Network) -> set[str]:
    """The tensors that reach a softmax, whole or spelled out, through no product or norm."""
    reaching: set[str] = set()
    for node in reversed(network.nodes):
        takes_exponents = isinstance(node.op, ops.Softmax) or node.op == _EXP
        passes_on = not isinstance(node.op, _MIXING) and not reaching.isdisjoint(node.outputs)
        if takes_exponents or passes_on:
            reaching.update(node.inputs)
    return reaching


def _pads_with_a_large_value(node: Node) -> bool:
    return isinstance(node.op, ops.Pad) and _is_large(np.asarray(node.op.value, np.float64))


def _is_large(value: Array) -> bool:
    """Whether a finite float in it is. Half holds an infinity exactly."""
    if value.dtype.kind != "f":
        return False
    if value.min(initial=0) > -_LARGE and value.max(initial=0) < _LARGE:
        return False
    return bool((np.abs(value[np.isfinite(value)]) >= _LARGE).any())
