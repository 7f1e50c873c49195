"""Rounds weights to half, for a backend that stores them so. Run it after every other rewrite."""

import numpy as np
from numpy.typing import DTypeLike

from twinfer.compiler.passes.draft import Draft
from twinfer.graph.network import Network
from twinfer.graph.ops import Filter, MatMul


def round_weights_to_half(
    network: Network, dtype: DTypeLike = np.float16
) -> tuple[Network, frozenset[str]]:
    """A copy whose constant float32 weights hold values of `dtype`, and their names.

    They are new constants, still float32. A tensor of weights that would overflow stays as it is.
    """
    draft = Draft(network)
    rounded: dict[str, str | None] = {}
    for node in network.nodes:
        inputs = list(node.inputs)
        if isinstance(node.op, Filter | MatMul):
            if inputs[1] not in rounded:
                rounded[inputs[1]] = _rounded(draft, inputs[1], dtype)
            inputs[1] = rounded[inputs[1]] or inputs[1]
        draft.add(node.op, inputs, node.outputs, node.origin)
    draft.close(network.outputs)
    result = draft.network()
    return result, frozenset(name for name in rounded.values() if name and name in result.constants)


def _rounded(draft: Draft, name: str, dtype: DTypeLike) -> str | None:
    weights = draft.constants.get(name)
    if weights is None or weights.dtype != np.float32:
        return None
    with np.errstate(over="ignore"):
        half = weights.astype(dtype).astype(np.float32)
    if (np.isinf(half) & np.isfinite(weights)).any():
        return None
    return draft.constant(name, half)
