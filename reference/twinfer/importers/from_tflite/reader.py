"""Reads a TFLite model."""

import struct
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import tflite

from twinfer.errors import GraphError, ModelError, UnsupportedError
from twinfer.graph.network import Network, updated
from twinfer.graph.ops import Function
from twinfer.graph.ops.base import require
from twinfer.graph.types import Array
from twinfer.importers.arguments import Arguments
from twinfer.importers.files import Fetch
from twinfer.importers.folding import FoldingBuilder
from twinfer.importers.from_tflite import (
    control_flow,
    detection,
    elementwise,
    hybrid,
    linear,
    logic,
    movement,
    quantized,
    recurrent,
    reduction,
    resize,
    variables,
)
from twinfer.importers.from_tflite.control_flow import Call
from twinfer.importers.from_tflite.flatbuffer import Subgraph, Tensor, TfliteFile
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.operands import require_operands
from twinfer.importers.from_tflite.quantized import int16
from twinfer.importers.limits import DEFAULTS, Limits
from twinfer.importers.shapes import DeclaredShape, ShapeSource, resolve_shapes
from twinfer.importers.translation import Lowering, Translation, as_list, blaming, needed_by
from twinfer.importers.value import Value
from twinfer.importers.wiring import SourceNode, in_order

_DEEPEST_CALL = 32

ON_ANY_OPERANDS = {**detection.LOWERINGS, **recurrent.LOWERINGS}
"""These take quantised operands as well as floats."""
LOWERINGS: dict[str, Lowering] = {
    **ON_ANY_OPERANDS,
    **elementwise.LOWERINGS,
    **linear.LOWERINGS,
    **logic.LOWERINGS,
    **movement.LOWERINGS,
    **movement.UNSCALED,
    **reduction.LOWERINGS,
    **resize.LOWERINGS,
}


def _no_files(location: str, offset: int, length: int) -> bytes:
    raise ModelError("it lies in another file; give the model's path instead")


def read_tflite(
    content: bytes,
    shapes: ShapeSource,
    arguments: Arguments | None = None,
    *,
    limits: Limits = DEFAULTS,
    fetch: Fetch = _no_files,
    signature: str | None = None,
    every_tensor: bool = False,
) -> Network:
    """Import the model in `content`. `fetch` reads its external buffers."""
    with blaming("the TFLite model is truncated or damaged"):
        file = TfliteFile(content, fetch, limits)
        graph = file.main(signature)
        first_values = _first_values(file, graph, limits)
    tensors = graph.tensors
    called = replace(
        graph.signature, optional_inputs=frozenset(first_values), variables=first_values
    )
    declared = {name: tensors[name].shape for name in graph.inputs}
    declared |= {name: DeclaredShape(x.shape) for name, x in first_values.items()}
    # Asking for plain numbers fixes any length: only ONNX's lowerings can follow one.
    given = {x: tuple(map(int, y)) for x, y in resolve_shapes(declared, shapes, called).items()}
    updates = {name: updated(name) for name in first_values if name in given}
    names, outputs = (
        [*tensors, *first_values, *updates.values()],
        [*graph.outputs, *updates.values()],
    )
    translation = Translation(graph.nodes, names, outputs, limits, arguments)
    calls = _Calls(file, translation.builder)
    for name in graph.inputs:
        if obstacle := tensors[name].obstacle:
            translation.refuse_tensor(name, f"{obstacle} inputs", is_input=True)
        else:
            translation.add_input(name, given[name], np.dtype(tensors[name].type_name))
            translation.builder.set_quantization(name, tensors[name].quantization)
    for name, data in _constants(graph).items():
        translation.add_constant(name, data)
        translation.builder.set_quantization(name, tensors[name].quantization)
    for name, data in first_values.items():
        if name in given:
            translation.add_input(name, data.shape, data.dtype)
        elif name not in tensors:
            translation.add_constant(name, data)
        if name not in tensors:
            calls.variables.values[name] = Value(translation.builder, name)
    for node in in_order(graph.nodes):
        try:
            lowering = calls.lowering(_without_states(node, graph), tensors)
        except UnsupportedError as error:
            translation.refuse(node, str(error))
        else:
            translation.lower(_with_given_states(node, graph, updates), lowering)
    for name in [name for name in updates if name not in tensors]:
        last = SourceNode("READ_VARIABLE", updates[name], (), (updates[name],))
        translation.lower(last, partial(_copy, calls.variables.values[name]))
    return translation.finish(called, every_tensor)


def _first_values(file: TfliteFile, graph: Subgraph, limits: Limits) -> dict[str, Array]:
    """What each variable holds before the first run: by `CALL_ONCE`, or zeros for an LSTM's."""
    calls = _Calls(file, FoldingBuilder((), limits))
    zeros = {}
    for node in graph.nodes:
        if node.kind == "CALL_ONCE":
            calls.lower(node.options(tflite.CallOnceOptions).InitSubgraphIndex(), [])
        for name in _states(node, graph).values():
            if (shape := graph.tensors[name].shape.default) and name not in graph.inputs:
                zeros[name] = np.broadcast_to(np.float32(0), shape)
    first_values = calls.variables.constants()
    require(graph.tensors.keys().isdisjoint(first_values), "a tensor has the name of a variable")
    return first_values | zeros


def _copy(x: Value, node: SourceNode) -> Value:
    return x.map(Function.COPY)


class _Calls:
    """Lowers the subgraphs that nodes call. Their constants are made once."""

    def __init__(self, file: TfliteFile, builder: FoldingBuilder) -> None:
        self._file, self._builder = file, builder
        self._depth = 0
        self._scopes: dict[tuple[str, int], dict[str, Value]] = {}
        self.variables = variables.Variables(builder)

    def lowering(self, node: TfliteNode, tensors: Mapping[str, Tensor]) -> Lowering:
        """Raises `UnsupportedError` with what is lacking: nothing for an unknown operator."""
        if node.kind in variables.KINDS:
            return _labelled(self.variables.lowerings[node.kind])
        return _lowering(node, tensors, self.lower)

    def lower(self, index: int, operands: Sequence[Value]) -> list[Value]:
        require(self._depth < _DEEPEST_CALL, f"its subgraphs nest over {_DEEPEST_CALL} deep")
        graph = self._file.subgraph(index)
        require(len(operands) == len(graph.inputs), f"its subgraph has {len(graph.inputs)} inputs")
        values = self._scope(index, graph) | dict(zip(graph.inputs, operands))

        def value(name: str) -> Value:
            require(name in values, f"no input, constant or earlier node gives {name!r}")
            return values[name]

        self._depth += 1
        try:
            for stored in in_order(graph.nodes):
                node = _without_states(stored, graph)
                with self._builder.inside(node.name), needed_by("subgraph", node):
                    lowering = self.lowering(node, graph.tensors)
                    results = lowering(node, *(value(x) if x else None for x in node.inputs))
                values.update(zip(node.outputs, as_list(results)))
        finally:
            self._depth -= 1
        return list(map(value, graph.outputs))

    def _scope(self, index: int, graph: Subgraph) -> dict[str, Value]:
        """Each calling node has its own, since it may give one of them the name of its result."""
        key = self._builder.origin, index
        if key not in self._scopes:
            scope = self._scopes[key] = {}
            for name, data in _constants(graph).items():
                scope[name] = Value.of(self._builder, data)
                self._builder.set_quantization(scope[name].name, graph.tensors[name].quantization)
        return self._scopes[key]


def _constants(graph: Subgraph) -> dict[str, Array]:
    computed = {*graph.inputs, *(name for node in graph.nodes for name in node.outputs)}
    stored = {name: tensor.data for name, tensor in graph.tensors.items() if name not in computed}
    return {name: data for name, data in stored.items() if data is not None}


def _states(node: TfliteNode, graph: Subgraph) -> dict[int, str]:
    """The variable tensors in which a recurrent layer keeps its state, by their positions."""
    positions = recurrent.STATES if node.kind == recurrent.LSTM else ()
    operands = {at: name for at, name in enumerate(node.inputs) if at in positions and name}
    return {at: x for at, x in operands.items() if graph.tensors[x].obstacle == "variable"}


def _without_states(node: TfliteNode, graph: Subgraph, kept: Container[str] = ()) -> TfliteNode:
    """A state that is left out starts as zeros."""
    dropped = {at for at, name in _states(node, graph).items() if name not in kept}
    return replace(
        node, inputs=tuple("" if at in dropped else x for at, x in enumerate(node.inputs))
    )


def _with_given_states(node: TfliteNode, graph: Subgraph, updates: Mapping[str, str]) -> TfliteNode:
    """A state that is an input has its last value as a further result."""
    if not (states := _states(node, graph)):
        return node
    lasts = (updates.get(states.get(at, ""), "") for at in recurrent.STATES)
    return replace(_without_states(node, graph, updates), outputs=(*node.outputs, *lasts))


def _lowering(node: TfliteNode, tensors: Mapping[str, Tensor], call: Call) -> Lowering:
    kind, involved = node.kind, [tensors[name] for name in node.inputs + node.outputs if name]
    if not any(kind in each for each in (LOWERINGS, quantized.LOWERINGS, control_flow.LOWERINGS)):
        raise UnsupportedError
    allowed = (None, "resource") if kind in control_flow.LOWERINGS else (None,)
    if obstacle := next((x.obstacle for x in involved if x.obstacle not in allowed), None):
        raise UnsupportedError(f"on {obstacle} tensors")
    if kind in control_flow.LOWERINGS:
        return _labelled(partial(control_flow.LOWERINGS[kind], call))
    if kind in LOWERINGS and (kind in ON_ANY_OPERANDS or not any(map(_is_quantized, involved))):
        return _labelled(LOWERINGS[kind])
    if kind in hybrid.LOWERINGS and node.result_types == ("float32",):
        return _labelled(hybrid.LOWERINGS[kind])
    if any(_is_quantized(tensor) and "16" in tensor.type_name for tensor in involved):
        if kind not in int16.LOWERINGS:
            raise UnsupportedError("on quantised int16 tensors")
        return _labelled(int16.LOWERINGS[kind])
    if kind in quantized.LOWERINGS:
        return _labelled(quantized.LOWERINGS[kind])
    raise UnsupportedError("on quantised tensors")


def _is_quantized(tensor: Tensor) -> bool:
    """Whether its scale counts. LiteRT computes on integers wider than 16 bits as they are."""
    return tensor.quantization is not None and np.dtype(tensor.type_name).itemsize <= 2


def _labelled(lowering: Lowering) -> Lowering:
    """Gives each result the quantisation that the file declares for it."""

    def lower(node: TfliteNode, *operands: Value | None) -> list[Value]:
        require_operands(node)
        try:
            lowered = lowering(node, *operands)
        except struct.error:
            raise GraphError("its options lie outside the file") from None
        results = as_list(lowered)
        for position, (y, declared) in enumerate(zip(results, node.result_quantizations)):
            if y.builder.types[y.name].quantization != declared:
                if y in operands:  # An operand keeps its own quantisation.
                    y = results[position] = y.map(Function.COPY)
                y.builder.set_quantization(y.name, declared)
        return results

    return lower
