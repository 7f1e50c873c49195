"""Rewrites a network so that its spatial operators run with the channels last.

Each tensor of the model is stored in some order of its axes. Spatial operators choose the order,
operators that can work in any order pass it on, and the model's own reorders change only the
book-keeping. Elements move when a reader needs an order in which the tensor is not stored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from twinfer.compiler.passes import axes
from twinfer.compiler.passes.axes import Order
from twinfer.compiler.passes.draft import Draft
from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.ops.movement import inverse
from twinfer.graph.types import DataLayout

_Spatial = ops.Filter | ops.Pool | ops.DepthToSpace | ops.BatchToSpace
_OneAxis = (
    ops.BatchNorm | ops.Concat | ops.CumSum | ops.Gather | ops.Softmax | ops.Split | ops.TopIndices
)
_AnyOrder = (
    _OneAxis
    | ops.Broadcast
    | ops.Cast
    | ops.Elementwise
    | ops.Normalize
    | ops.Pad
    | ops.Reduce
    | ops.Rescale
    | ops.Resize
    | ops.Slice
)


def channels_last(network: Network) -> Network:
    """`network` with every spatial operator in NHWC. Inputs, outputs and weights keep theirs."""
    rewrite = _Rewrite(network)
    for node in network.nodes:
        rewrite.place(node)
    return rewrite.finish()


class _Home(NamedTuple):
    """A tensor of the model, transposed to `order`, is the tensor `stored`."""

    stored: str
    order: Order


class _Rewrite:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._draft = Draft(network)
        self._wishes = _wishes(network)
        self._homes = {
            name: _Home(name, axes.identity(network.types[name].rank))
            for name in (*network.inputs, *network.constants)
        }

    def place(self, node: Node) -> None:
        op = node.op
        if isinstance(op, ops.Reorder):
            stored, order = self._homes[node.inputs[0]]
            self._homes[node.output] = _Home(stored, axes.compose(inverse(op.sources), order))
        elif isinstance(op, _Spatial) and op.layout is DataLayout.NCHW:
            order = _channels_last_order(self._network.types[node.output].rank)
            self._emit(node, replace(op, layout=DataLayout.NHWC), order)
        elif not _passes_order_on(self._network, node):
            self._emit(node, op, None)
        elif isinstance(op, ops.Reshape):
            self._place_reshape(node)
        else:
            order = self._cheapest_order(node)
            self._emit(node, _in_order(op, order), order)

    def finish(self) -> Network:
        producers = self._network.producers
        self._draft.close(
            {
                name: self._fetch(tensor, None, producers[tensor].origin)
                if tensor in producers
                else tensor
                for name, tensor in self._network.outputs.items()
            }
        )
        return self._draft.network()

    def _emit(self, node: Node, op: ops.Op, order: Order | None) -> None:
        """Add `op` for `node`, with its data and results in `order`, or else in the model's."""
        data = len(_data(node))
        operands = [
            self._fetch(name, order if slot < data else None, node.origin)
            for slot, name in enumerate(node.inputs)
        ]
        for name in node.outputs:
            plain = axes.identity(self._network.types[name].rank)
            if order is None or order == plain:
                self._homes[name] = _Home(name, plain)
            else:
                self._homes[name] = _Home(self._draft.derive(name, ops.Transpose(order)), order)
        results = [self._homes[name].stored for name in node.outputs]
        self._draft.add(op, operands, results, node.origin)

    def _place_reshape(self, node: Node) -> None:
        (operand,) = node.inputs
        after = self._network.types[node.output].shape
        needed, order = min(self._routes(node), key=lambda route: self._cost(operand, route[0]))
        source = self._homes[operand].stored
        if not self._lies_in(operand, needed):
            source = self._fetch(operand, needed, node.origin)
        name = node.output
        if order != axes.identity(len(after)):
            name = self._draft.derive(name, ops.Transpose(order))
        reshape = ops.Reshape(axes.permuted(after, order))
        self._homes[node.output] = _Home(
            self._draft.moved(source, reshape, node.origin, name), order
        )

    def _routes(self, node: Node) -> Iterator[tuple[Order, Order]]:
        """Orders of operand and result between which the reshape is still one, best first."""
        (operand,) = node.inputs
        before, after = (self._network.types[name].shape for name in (operand, node.output))
        present, wish = self._homes[operand].order, self._wishes[node.output]
        if (needed := axes.order_before_reshape(before, after, wish)) is not None:
            yield needed, wish
        elif (carried := axes.order_before_reshape(after, before, present)) is not None:
            yield present, carried
        yield axes.identity(len(before)), axes.identity(len(after))

    def _cheapest_order(self, node: Node) -> Order:
        """The order that moves the fewest elements, counting the move that a reader will need."""
        data, wish = _data(node), max(self._wishes[name] for name in node.outputs)
        varying = [name for name in data if self._homes[name].stored not in self._draft.constants]
        varying.sort(key=lambda name: -self._network.types[name].size)
        candidates = dict.fromkeys(_lifted(self._homes[name].order, len(wish)) for name in varying)
        if not any(self._cost(name, wish) for name in varying):
            candidates[wish] = None

        def cost(order: Order) -> int:
            results = (self._network.types[name] for name in node.outputs)
            return sum(self._cost(name, order) for name in set(varying)) + sum(
                result.size
                for result in results
                if axes.long_axes(result.shape, order) != axes.long_axes(result.shape, wish)
            )

        usable = (order for order in candidates if _rounds_alike(node.op, order))
        return min(usable, key=cost, default=axes.identity(len(wish)))

    def _transpose(self, tensor: str, order: Order) -> ops.Transpose:
        """What takes `tensor` from its home to `order`, which may have more axes."""
        present = _lifted(self._homes[tensor].order, len(order))
        return ops.Transpose(axes.compose(inverse(present), order))

    def _lies_in(self, tensor: str, order: Order) -> bool:
        stored = self._draft.types[self._homes[tensor].stored]
        shape = axes.lifted(stored.shape, len(order))
        return axes.is_reshape(shape, self._transpose(tensor, order).perm)

    def _cost(self, tensor: str, order: Order) -> int:
        """How many more elements must move at run time to have `tensor` in `order`."""
        stored = self._homes[tensor].stored
        free = (
            stored in self._draft.constants
            or self._lies_in(tensor, order)
            or self._draft.find_move(stored, self._transpose(tensor, order))
        )
        return 0 if free else self._draft.types[stored].size

    def _fetch(self, tensor: str, order: Order | None, origin: Sequence[str]) -> str:
        """A stored tensor that broadcasts as `tensor` does in `order`, or else in the model's."""
        plain = axes.identity(self._network.types[tensor].rank)
        if order is None or order == axes.identity(len(order)):
            order = plain
        stored, transpose = self._homes[tensor].stored, self._transpose(tensor, order)
        if transpose.perm == axes.identity(len(order)) and len(order) == len(plain):
            return stored
        producer = self._network.producers.get(tensor)
        if producer and isinstance(producer.op, ops.Reorder):
            origin = producer.origin if order == plain else (*producer.origin, *origin)
        return self._draft.rearranged(stored, transpose, origin, tensor if order == plain else None)


def _wishes(network: Network) -> dict[str, Order]:
    """For each tensor, the order in which the operators downstream would like it."""
    wishes = {name: axes.identity(declared.rank) for name, declared in network.types.items()}
    for node in reversed(network.nodes):
        # The identity sorts first, so a part of a split that has a wish speaks for the whole.
        op, below = node.op, max(wishes[name] for name in node.outputs)
        wish: Order | None
        if isinstance(op, ops.Reorder):
            wish = axes.compose(op.sources, below)
        elif isinstance(op, _Spatial) and op.layout is DataLayout.NCHW:
            wish = _channels_last_order(len(below))
        elif not _passes_order_on(network, node):
            wish = None
        elif isinstance(op, ops.Reshape):
            wish = axes.order_before_reshape(network.types[node.inputs[0]].shape, op.shape, below)
        else:
            wish = below
        if wish is not None and wish != axes.identity(len(wish)):
            for name in _data(node):
                extra = len(wish) - network.types[name].rank
                wishes[name] = tuple(axis - extra for axis in wish if axis >= extra)
    return wishes


def _passes_order_on(network: Network, node: Node) -> bool:
    if isinstance(node.op, ops.Gather) and network.types[node.inputs[1]].rank != 1:
        return False
    return isinstance(node.op, _AnyOrder | ops.Reshape) and not any(
        axes.quantized_per_axis(network.types[name]) for name in _data(node)
    )


def _rounds_alike(op: ops.Op, order: Order) -> bool:
    """Whether `order` keeps the bits. A resize's depend on which axis it interpolates first."""
    if not isinstance(op, ops.Resize) or op.interpolation is ops.Interpolation.NEAREST:
        return True
    sampled = [axis for axis in order if op.axes[axis]]
    return sampled == sorted(sampled)


def _data(node: Node) -> tuple[str, ...]:
    """The leading operands whose axes are the result's, unlike weights, statistics and indices."""
    all_are_data = isinstance(node.op, ops.Elementwise | ops.Rescale | ops.Concat)
    return node.inputs if all_are_data else node.inputs[:1]


def _channels_last_order(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _lifted(order: Order, rank: int) -> Order:
    """`order` behind the leading axes that broadcasting adds."""
    extra = rank - len(order)
    return (*range(extra), *(axis + extra for axis in order))


def _in_order(op: ops.Op, order: Order) -> ops.Op:
    """`op` for tensors that are transposed to `order`."""
    if isinstance(op, _OneAxis):
        return replace(op, axis=order.index(op.axis))
    match op:
        case ops.Broadcast():
            return replace(op, shape=axes.permuted(op.shape, order))
        case ops.Pad():
            return replace(op, pads=axes.permuted(op.pads, order))
        case ops.Reduce() | ops.Normalize():
            return replace(op, axes=tuple(sorted(map(order.index, op.axes))))
        case ops.Resize():
            return replace(op, axes=axes.permuted(op.axes, order))
        case ops.Slice():
            return ops.Slice(*(axes.permuted(v, order) for v in (op.starts, op.steps, op.sizes)))
    return op
