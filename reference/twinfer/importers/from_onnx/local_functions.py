"""The functions that a model defines for itself, expanded where they are called.

`onnx.inliner` drops an attribute's default, and skips a function of another opset.
"""

import graphlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import onnx

from twinfer.errors import ModelError
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import (
    STANDARD_DOMAINS,
    OnnxNode,
    standard_opset,
    subgraphs,
    with_attributes,
)
from twinfer.importers.limits import Limits, enforce
from twinfer.importers.wiring import describe_cycle

_Key: TypeAlias = tuple[str, str, str]
_WHOLE = "the model with its functions expanded"


def expanded_nodes(model: onnx.ModelProto, opset: int, limits: Limits) -> list[OnnxNode]:
    """The graph's nodes, with each call replaced by its function's."""
    functions = {_key(f.domain, f.name, f.overload): f for f in model.functions}
    if not functions:
        enforce(limits, "max_nodes", len(model.graph.node), "the model")
        return [OnnxNode.of(proto, opset) for proto in model.graph.node]
    require(len(functions) == len(model.functions), "two functions have the same name")
    enforce(limits, "max_nodes", _count(model.graph.node, functions), _WHOLE)
    suffixes, size, nodes = _suffixes(model), 0, []
    stack = [(iter(model.graph.node), opset)]
    while stack:
        protos, version = stack[-1]
        if (proto := next(protos, None)) is None:
            stack.pop()
            continue
        size += proto.ByteSize()
        enforce(limits, "max_total_bytes", size, _WHOLE)
        if (function := functions.get(_callee(proto))) is None:
            nodes.append(OnnxNode.of(proto, version))
        else:
            body = _body(function, proto, next(suffixes))
            stack.append((body, standard_opset(function.opset_import, version)))
    return nodes


def _count(graph: Iterable[onnx.NodeProto], functions: Mapping[_Key, onnx.FunctionProto]) -> int:
    """How many nodes and calls there are. Functions that each call the next twice make billions."""
    callees = {key: [*map(_callee, function.node)] for key, function in functions.items()}
    counts: dict[_Key, int] = {}
    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            counts[key] = min(1 + sum(map(counts.__getitem__, callees.get(key, ()))), 2**63)
    except graphlib.CycleError as error:
        cycle = describe_cycle([name for _, name, _ in reversed(error.args[1])])
        raise ModelError(f"the model's functions call each other in a cycle: {cycle}") from None
    return sum(counts.get(_callee(node), 1) for node in graph)


def _suffixes(model: onnx.ModelProto) -> Iterator[str]:
    """A suffix for each call, which makes its inner names unlike any others."""
    graph = model.graph
    names = [entry.name for entry in (*graph.input, *graph.initializer)]
    names += [name for node in graph.node for name in node.output]
    taken = {str(name).rpartition("__")[2] for name in names}
    return (f"__{number}" for number in itertools.count(1) if str(number) not in taken)


def _body(
    function: onnx.FunctionProto, call: onnx.NodeProto, suffix: str
) -> Iterator[onnx.NodeProto]:
    fits = len(call.input) <= len(function.input) and len(call.output) <= len(function.output)
    require(fits, f"a call of {function.name!r} has too many operands or results")
    require(all(isinstance(x, str) for x in (*call.input, *call.output)), "a name is not text")
    names = {"": ""} | dict(itertools.zip_longest(function.input, call.input, fillvalue=""))
    results = [(inner, outer) for inner, outer in zip(function.output, call.output) if outer]
    for inner, outer in results:
        names.setdefault(inner, outer)

    def renamed(inner: Iterable[str]) -> list[str]:
        return [names.get(name, f"{name}{suffix}") for name in inner]

    def adapted(proto: onnx.NodeProto) -> onnx.NodeProto:
        node = with_attributes(proto, attributes)
        node.input[:], node.output[:] = renamed(proto.input), renamed(proto.output)
        for graph in subgraphs(node):
            for inner in graph.node:
                inner.CopyFrom(adapted(inner))
            sparse = (tensor.values for tensor in graph.sparse_initializer)
            for entry in (*graph.initializer, *sparse, *graph.input, *graph.output):
                (entry.name,) = renamed([entry.name])
        return node

    attributes = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    for proto in function.node:
        node = adapted(proto)
        node.name = f"{proto.name}{suffix}" if proto.name else ""
        yield node
    for inner, outer in results:
        if names[inner] != outer:  # It is also an operand, or another result.
            yield onnx.helper.make_node("Identity", [names[inner]], [outer])


def _callee(node: onnx.NodeProto) -> _Key:
    return _key(node.domain, node.op_type, node.overload)


def _key(domain: str, name: str, overload: str) -> _Key:
    return "" if domain in STANDARD_DOMAINS else domain, name, overload
