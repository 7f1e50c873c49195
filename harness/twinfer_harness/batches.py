"""Works through a large batch in slices, which stay in the cache and can use every core.

A slice goes through the same nodes as the whole batch would, so no result changes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from twinfer.errors import OperandError
from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array, Shape
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.system.host import on_all_cores

_T = TypeVar("_T")

SLICE_ELEMENTS = 2**17
"""With fewer, a pass over an array is too short beside the call that starts it."""
_WEIGHT_SHARE = 1 / 4
"""Each slice goes over the weights again, though far less often than over its own elements."""


@dataclass(frozen=True)
class Slices:
    """Nodes that treat each entry of the first axis on its own."""

    nodes: Sequence[Node]
    batched: frozenset[str]
    """The tensors that have that axis. The others serve every entry."""
    spans: Sequence[slice]

    def map(
        self, work: Callable[[tuple[Node, ...], dict[str, Array]], _T], values: Mapping[str, Array]
    ) -> list[_T]:
        """What `work` makes of each slice's nodes and its part of `values`."""

        def on_slice(span: slice) -> _T:
            own = {name: x[span] if name in self.batched else x for name, x in values.items()}
            return work(tuple(self._resized(node, span) for node in self.nodes), own)

        return on_all_cores(on_slice, self.spans)

    def _resized(self, node: Node, span: slice) -> Node:
        if node.outputs[0] not in self.batched:
            return node
        entries = span.stop - span.start
        match node.op:
            case ops.Reshape(shape):
                return replace(node, op=ops.Reshape((entries, *shape[1:])))
            case ops.Slice(starts, steps, sizes):
                return replace(node, op=ops.Slice(starts, steps, (entries, *sizes[1:])))
        return node


def slices_of(network: Network, nodes: Sequence[Node]) -> Slices | None:
    """For nodes that all lead to the last one. None if they are small, or mix their entries."""
    types = network.types
    if not nodes or types[nodes[-1].outputs[0]].shape[:1] < (2,):
        return None
    batched, shared = {nodes[-1].outputs[0]}, set[str]()
    for node in reversed(nodes):
        if batched.isdisjoint(node.outputs):
            shared.update(node.inputs)
            continue
        shapes = [types[name].shape for name in node.inputs]
        having = _have_the_batch(node.op, shapes, types[node.outputs[0]].shape)
        if having is None:
            return None
        for name, has_it in zip(node.inputs, having):
            (batched if has_it else shared).add(name)
    if not batched.isdisjoint(shared):
        return None
    weights = max((types[name].size for name in shared), default=0)
    shape = max((types[name].shape for name in batched), key=math.prod)
    spans = spans_of(shape, max(SLICE_ELEMENTS, int(weights * _WEIGHT_SHARE)))
    return Slices(nodes, frozenset(batched), spans) if spans[1:] else None


def spans_of(shape: Shape, elements: int) -> list[slice]:
    """Parts of the first axis. All but the last have at least so many `elements`."""
    step = math.ceil(elements / max(math.prod(shape[1:]), 1))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def joined(parts: Sequence[Array]) -> Array:
    """As `numpy.concatenate`, with the axes in memory as the first part has them."""
    ends = np.cumsum([len(part) for part in parts])
    order = sorted(range(1, parts[0].ndim), key=lambda axis: -abs(parts[0].strides[axis]))
    stored = np.empty((ends[-1], *(parts[0].shape[x] for x in order)), np.result_type(*parts))
    whole = stored.transpose(np.argsort([0, *order]))

    def place(at: int) -> None:
        whole[ends[at] - len(parts[at]) : ends[at]] = parts[at]

    on_all_cores(place, range(len(parts)))
    return whole


def evaluated(network: Network, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
    """The reference's results for one node."""
    slices = slices_of(network, [node])
    if slices is None:
        return evaluate(node.op, operands)

    def work(nodes: Sequence[Node], values: Mapping[str, Array]) -> Array:
        return evaluate(nodes[0].op, [values[name] for name in node.inputs])[0]

    return [joined(slices.map(work, dict(zip(node.inputs, operands))))]


def reference_outputs(network: Network, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The reference's outputs by name. No other tensor is kept for longer than it is read."""
    values, returned = {**network.constants, **inputs}, set(network.outputs.values())
    last_readers = {name: node for node in network.nodes for name in node.inputs}
    for node in network.nodes:
        try:
            results = evaluated(network, node, [values[name] for name in node.inputs])
        except OperandError as error:
            raise error.at(node.origin) from None
        values.update(zip(node.outputs, results))
        for name in set(node.inputs) - returned:
            if last_readers[name] is node:
                del values[name]
    return {name: values[tensor] for name, tensor in network.outputs.items()}


def _have_the_batch(op: ops.Op, operands: Sequence[Shape], result: Shape) -> list[bool] | None:
    """Which operands have the first axis of the result, if the operator keeps its entries apart."""
    if isinstance(op, ops.Elementwise | ops.Cast | ops.Rescale):
        return [len(x) == len(result) and x[0] == result[0] for x in operands]
    if isinstance(op, ops.MatMul):
        left, right = (len(x) == len(result) and x[0] == result[0] for x in operands)
        return [left, right and len(result) > 2]
    if isinstance(op, ops.Concat):
        return [True] * len(operands) if op.axis else None
    if operands[0][:1] == result[:1] and _leaves_the_first_axis(op):
        return [True] + [False] * (len(operands) - 1)
    return None


def _leaves_the_first_axis(op: ops.Op) -> bool:
    """For an operator whose result has as many entries as its first operand."""
    match op:
        case ops.Filter() | ops.Pool() | ops.Reshape():
            return True
        case ops.BatchNorm() | ops.Softmax():
            return op.axis > 0
        case ops.Reduce() | ops.Normalize():
            return 0 not in op.axes
        case ops.Reorder():
            return op.perm[0] == 0
        case ops.Slice():
            return op.steps[0] == 1
        case ops.Pad():
            return not any(op.pads[0])
    return False
