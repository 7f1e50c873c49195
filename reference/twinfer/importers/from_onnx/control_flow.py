"""`If` becomes the branch that it takes, and `Loop` and `Scan` are unrolled."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from twinfer.errors import UnsupportedError
from twinfer.graph.ops.base import require
from twinfer.importers.folding import FoldingBuilder
from twinfer.importers.from_onnx.functions import Finder, lower_inner_nodes
from twinfer.importers.from_onnx.node import OnnxNode, initializers
from twinfer.importers.from_onnx.tensors import to_array, to_dtype
from twinfer.importers.recipes.movement import part_of, stack
from twinfer.importers.value import Value, normalize_axis
from twinfer.importers.wiring import in_order


class _Subgraph:
    """A graph in an attribute of `owner`. Its constants are read once, however often it runs."""

    def __init__(
        self,
        builder: FoldingBuilder,
        find: Finder,
        owner: OnnxNode,
        attribute: str,
        operands: Sequence[Value | None],
    ) -> None:
        self.graph: onnx.GraphProto = owner.get(attribute)
        self._builder, self._find = builder, find
        self._part = attribute.rpartition("_")[2]
        self._scope = dict(zip(owner.inputs, operands))
        for name, tensor in initializers(self.graph).items():
            self._scope[name] = Value.of(builder, to_array(tensor, builder.limits))
        nodes = in_order([OnnxNode.of(proto, owner.opset) for proto in self.graph.node])
        constants = [node for node in nodes if node.kind == "Constant"]
        lower_inner_nodes(constants, self._scope, find, self._part)
        self._nodes = [node for node in nodes if node.kind != "Constant"]

    def lower(self, *arguments: Value) -> list[Value]:
        names = [entry.name for entry in self.graph.input]
        require(len(names) == len(arguments), f"its {self._part} must take {len(arguments)} inputs")
        values = self._scope | dict(zip(names, arguments))
        for node in self._nodes:
            with self._builder.inside(node.name):
                lower_inner_nodes([node], values, self._find, self._part)
        results = [values.get(entry.name) for entry in self.graph.output]
        for entry, y in zip(self.graph.output, results):
            require(y, f"no input, constant or earlier node gives {entry.name!r}")
        return list(filter(None, results))

    def require_results(self, count: int) -> None:
        given = len(self.graph.output)
        require(given == count, f"its {self._part} has {given} results, not {count}")

    def stacked(self, position: int, trips: Sequence[Sequence[Value]], axis: int = 0) -> Value:
        """One result of every trip, along a new axis. With no trip, its declared type counts."""
        if trips:
            parts = [results[position] for results in trips]
            return replace(stack(parts, axis), small_type=parts[0].small_type)
        declared = self.graph.output[position].type.tensor_type
        if not declared.elem_type:
            raise UnsupportedError("with no trip, and a result of undeclared type")
        shape = [max(dimension.dim_value, 0) for dimension in declared.shape.dim]
        shape.insert(normalize_axis(axis, len(shape) + 1), 0)
        self._builder.admit(shape, dtype := to_dtype(declared.elem_type))
        return Value.of(self._builder, np.zeros(shape, dtype))


def if_(
    builder: FoldingBuilder, find: Finder, node: OnnxNode, condition: Value, *captured: Value
) -> list[Value]:
    attribute = "then_branch" if condition.is_true() else "else_branch"
    branch = _Subgraph(builder, find, node, attribute, (condition, *captured))
    branch.require_results(len(node.outputs))
    return branch.lower()


def loop(
    builder: FoldingBuilder, find: Finder, node: OnnxNode, *operands: Value | None
) -> list[Value]:
    most, condition, *others = operands[: len(node.proto.input)]
    states, body = list(filter(None, others)), _Subgraph(builder, find, node, "body", operands)
    body.require_results(1 + len(node.outputs))
    carried = len(states)
    require(carried <= len(node.outputs), f"it needs at least {carried} results")
    goes_on = condition or Value.of(builder, np.array(True))
    numbers = itertools.count() if most is None else range(most.integer("a trip count"))
    trips: list[list[Value]] = []
    for number in numbers:
        # Without the operand, the body's condition is ignored.
        if condition and not goes_on.is_true():
            break
        builder.count_trips(1)
        trips.append(body.lower(Value.of(builder, np.array(number, np.int64)), goes_on, *states))
        goes_on, *states = trips[-1][: 1 + carried]
    return [*states, *(body.stacked(1 + at, trips) for at in range(carried, len(node.outputs)))]


def scan(builder: FoldingBuilder, find: Finder, node: OnnxNode, *operands: Value) -> list[Value]:
    if node.opset < 9:
        raise UnsupportedError(f"of opset {node.opset} (convert to 9 or later)")
    own, scanned = operands[: len(node.proto.input)], node.get("num_scan_inputs")
    require(
        isinstance(scanned, int) and 0 < scanned <= len(own), f"it cannot scan {scanned} inputs"
    )
    carried, body = len(own) - scanned, _Subgraph(builder, find, node, "body", operands)
    body.require_results(len(node.outputs))
    require(carried <= len(node.outputs), f"it needs at least {carried} results")
    states, sources = list(own[:carried]), [*zip(own[carried:], _ways(node, "input", scanned))]
    lengths = {x.shape[x.axis(axis)] for x, (axis, _) in sources}
    require(len(lengths) == 1, f"the scanned inputs have the lengths {sorted(lengths)}")
    builder.count_trips(length := lengths.pop())
    trips: list[list[Value]] = []
    for at in range(length):
        parts = (
            replace(part_of(x, length - 1 - at if back else at, axis), small_type=x.small_type)
            for x, (axis, back) in sources
        )
        trips.append(body.lower(*states, *parts))
        states = trips[-1][:carried]
    ways = enumerate(_ways(node, "output", len(node.outputs) - carried), carried)
    stacks = (body.stacked(at, trips[::-1] if back else trips, axis) for at, (axis, back) in ways)
    return [*states, *stacks]


def _ways(node: OnnxNode, side: str, count: int) -> list[tuple[int, int]]:
    """The axis of each scanned input or output, and whether it runs backwards."""
    lists = [node.get(f"scan_{side}_{what}", (0,) * count) for what in ("axes", "directions")]
    for numbers in lists:
        fits = isinstance(numbers, tuple) and [*map(type, numbers)] == [int] * count
        require(fits, f"the scanned {side}s need {count} axes and directions")
    return list(zip(*lists))


LOWERINGS: Mapping[str, Callable[..., list[Value]]] = {"If": if_, "Loop": loop, "Scan": scan}
"""Each takes the builder and the finder of lowerings before the node."""
