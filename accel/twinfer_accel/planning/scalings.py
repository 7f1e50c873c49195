"""Turns a convolution that only scales each channel into an operator that an epilogue can hold.

Converters write a batch norm so when no convolution comes before it.
"""

import numpy as np

from twinfer.compiler.passes.draft import Draft
from twinfer.graph import ops
from twinfer.graph.network import Network, Node


def with_scalings(network: Network) -> Network:
    if not any(_only_scales(network, node) for node in network.nodes):
        return network
    draft = Draft(network)
    for node in network.nodes:
        if not _only_scales(network, node):
            draft.add(node.op, node.inputs, node.outputs, node.origin)
            continue
        assert isinstance(node.op, ops.Conv)
        x, weights, *bias = node.inputs
        gains = network.constants[weights].flatten()
        gamma, zeros, ones = (
            draft.constant(weights, array)
            for array in (gains, np.zeros_like(gains), np.ones_like(gains))
        )
        op = ops.BatchNorm(node.op.layout.channel_axis(network.types[x].rank), 0.0)
        draft.add(op, [x, gamma, *(bias or [zeros]), zeros, ones], node.outputs, node.origin)
    draft.close(network.outputs)
    return draft.network()


def _only_scales(network: Network, node: Node) -> bool:
    op = node.op
    if not isinstance(op, ops.Conv) or not network.constants.keys() >= {*node.inputs[1:]}:
        return False
    weights = network.constants[node.inputs[1]]
    return (
        weights.dtype == np.float32
        and weights.size == len(weights) == op.groups > 1
        and set(op.window.strides) == {1}
        and not any(map(any, op.window.pads))
    )
