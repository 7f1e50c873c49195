"""The functions that a model defines for itself, expanded where they are called."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from twinfer.errors import ModelError, UnsupportedError
from twinfer.importers.from_onnx.node import STANDARD_DOMAINS
from twinfer.importers.limits import Limits, enforce
from twinfer.importers.wiring import describe_cycle

_DEEPEST = 100
"""The inliner recurses once for each level of calls."""

_Key: TypeAlias = tuple[str, str, str]


class _Expansion(NamedTuple):
    nodes: int = 0
    size: int = 0
    depth: int = 0


def expanded(model: onnx.ModelProto, limits: Limits) -> onnx.ModelProto:
    """A few functions that each call the next twice make billions of nodes, so count first."""
    if not model.functions:
        return model
    whole = _expansion(model)
    what = "the model with its functions expanded"
    enforce(limits, "max_nodes", whole.nodes, what)
    enforce(limits, "max_total_bytes", whole.size, what)
    if whole.depth > _DEEPEST:
        raise ModelError(f"the model's functions nest {whole.depth} deep, and {_DEEPEST} may")
    try:
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, DecodeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the model's functions cannot be inlined: {error}") from None


def _expansion(model: onnx.ModelProto) -> _Expansion:
    bodies = {_key(f.domain, f.name, f.overload): [*_nested(f.node)] for f in model.functions}
    if len(bodies) < len(model.functions):
        raise ModelError("two of the model's functions have the same name")
    main = [*_nested(model.graph.node)]
    calls = [node for body in (main, *bodies.values()) for node in body if _callee(node) in bodies]
    arguments = [attribute for call in calls for attribute in call.attribute]
    arguments += [default for function in model.functions for default in function.attribute_proto]
    if any(argument.HasField("g") or argument.graphs for argument in arguments):
        raise UnsupportedError("the model passes a subgraph to a function, which is control flow")
    largest = max((argument.ByteSize() for argument in arguments), default=0)
    callees = {key: [k for k in map(_callee, body) if k in bodies] for key, body in bodies.items()}
    known: dict[_Key, _Expansion] = {}
    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            known[key] = _total(bodies[key], known, largest)
    except graphlib.CycleError as error:
        cycle = describe_cycle([name for _, name, _ in reversed(error.args[1])])
        raise ModelError(f"the model's functions call each other in a cycle: {cycle}") from None
    return _total(main, known, largest)


def _total(
    nodes: Iterable[onnx.NodeProto], known: Mapping[_Key, _Expansion], argument_size: int
) -> _Expansion:
    """A call counts as a node too. Counts saturate, so that each stays a small number."""
    count = size = depth = 0
    for node in nodes:
        inner = known.get(_callee(node), _Expansion())
        references = sum(bool(attribute.ref_attr_name) for attribute in node.attribute)
        count += 1 + inner.nodes
        size += node.ByteSize() + references * argument_size + inner.size
        depth = max(depth, inner.depth)
    return _Expansion(min(count, 2**63), min(size, 2**63), depth + 1)


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        pending += [x for a in node.attribute for graph in (a.g, *a.graphs) for x in graph.node]


def _callee(node: onnx.NodeProto) -> _Key:
    return _key(node.domain, node.op_type, node.overload)


def _key(domain: str, name: str, overload: str) -> _Key:
    return "" if domain in STANDARD_DOMAINS else domain, name, overload
