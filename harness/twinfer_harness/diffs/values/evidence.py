"""Finds the nodes whose values were NaN or infinite, so that a fault in them could not show."""

from collections.abc import Sequence

import numpy as np

from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array

NO_EVIDENCE = "so a fault could not show; try inputs that keep the values finite"
ALL_EMPTY = "every result is empty, so a wrong value could not show; try other inputs"

_MOST_NAN = 0.9
"""With a larger share of NaN, too few elements are left for a fault in an edge or a tail to show.

Infinities have no such limit, since an attention mask may fill nearly all of a tensor with them.
"""


def blindness(network: Network, node: Node, operands: Sequence[Array], result: Array) -> str:
    """Why a fault in `node` could not show in these values, or nothing if it could."""
    varying = [
        _blankness(network, name, value)
        for name, value in zip(node.inputs, operands)
        if name not in network.constants and value.size
    ]
    if not varying:
        return ""
    # A float result shows whether a blank operand spoils it. A comparison or an index hides that.
    if all(varying) or (any(varying) and result.dtype.kind != "f"):
        return f"{node} read values that are {max(varying)}, {NO_EVIDENCE}"
    if blank := _blankness(network, node.outputs[0], result):
        return f"{node} gives values that are {blank}, {NO_EVIDENCE}"
    return ""


def _blankness(network: Network, name: str, exact: Array) -> str:
    """What is wrong with a tensor's values, which may not yet be rounded to its type."""
    dtype = network.types[name].dtype
    if dtype.kind != "f" or not exact.size:
        return ""
    if np.isfinite(exact.flat[0].astype(dtype)) and not np.isnan(exact.max()):
        return ""
    if not np.isfinite(exact.astype(dtype)).any():
        return "all NaN or infinite"
    return "nearly all NaN" if np.isnan(exact).mean() > _MOST_NAN else ""
