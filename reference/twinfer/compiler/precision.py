"""Which tensors of a float32 network are stored as half under `precision="float16"`."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network
from twinfer.graph.types import Array

LARGEST_HALF = 65504.0
_MIXING = (ops.Filter, ops.MatMul, ops.Softmax, ops.Normalize)
_ADD, _MUL = ops.Elementwise(ops.Function.ADD), ops.Elementwise(ops.Function.MUL)


def stored_as_half(network: Network) -> set[str]:
    """Every computed float32 tensor, but for those that must keep their type.

    These are the outputs, the tensors that cross between backends, the squares of a norm, and
    those that a constant beyond half's range flows into unmixed, such as an attention mask.
    """
    kept = {*network.outputs.values(), *_summed_squares(network)}
    wide = {name for name, value in network.constants.items() if _exceeds_half(value)}
    for node in network.nodes:
        if isinstance(node.op, ops.Transfer):
            kept.update(node.inputs, node.outputs)
        if not isinstance(node.op, _MIXING) and not wide.isdisjoint(node.inputs):
            wide.update(node.outputs)
    floats = {name for name in network.producers if network.types[name].dtype == np.float32}
    for node in reversed(network.nodes):
        # A window has the type of its root.
        if isinstance(node.op, ops.Split) and not kept.isdisjoint(node.outputs):
            kept.update(node.inputs)
        if isinstance(node.op, ops.Concat) and not kept.isdisjoint(node.inputs):
            kept.update(node.outputs)
    return floats - kept - wide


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


def _exceeds_half(value: Array) -> bool:
    if value.dtype.kind != "f":
        return False
    if value.min(initial=0) >= -LARGEST_HALF and value.max(initial=0) <= LARGEST_HALF:
        return False
    return bool((np.abs(value[np.isfinite(value)]) > LARGEST_HALF).any())
