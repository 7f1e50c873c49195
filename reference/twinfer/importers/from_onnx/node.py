"""An ONNX node as its lowering sees it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import onnx

from twinfer.errors import GraphError, UnsupportedError
from twinfer.graph.ops.base import require
from twinfer.importers.value import Value
from twinfer.importers.wiring import SourceNode

STANDARD_DOMAINS = ("", "ai.onnx")
FIRST_OPSET = 7
"""An older model may use the operators that had reached their form of this opset."""
GRAPH_ATTRIBUTES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}


@dataclass(frozen=True)
class OnnxNode(SourceNode):
    """A node with its opset. Its inputs also list what its subgraphs read outside."""

    proto: onnx.NodeProto
    opset: int

    @classmethod
    def of(cls, proto: onnx.NodeProto, opset: int) -> "OnnxNode":
        domain = "" if proto.domain in STANDARD_DOMAINS else f"{proto.domain}."
        kind = f"{domain}{proto.op_type}"
        name = proto.name or next(filter(None, proto.output), kind)
        return cls(kind, name, _inputs(proto), tuple(proto.output), proto, opset)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Those that are given, over the defaults of the node's opset."""
        given = {attribute.name: _plain(attribute) for attribute in self.proto.attribute}
        return _defaults(self.kind, self.opset) | given

    def get(self, attribute: str, default: Any = None) -> Any:
        """An attribute's value. `default` serves where the node's opset gives it none."""
        return self.attributes.get(attribute, default)

    def choice(self, attribute: str, default: str, *others: str) -> str:
        """A string attribute with a fixed set of values."""
        chosen: str = self.get(attribute, default)
        if chosen not in (default, *others):
            raise GraphError(f"{attribute} is {chosen!r}, not one of {[default, *others]}")
        return chosen

    def integers(self, attribute: str, operand: Value | None) -> tuple[int, ...] | None:
        """A list that is an attribute in early opsets and an operand in later ones."""
        return self.get(attribute) if operand is None else operand.integers(attribute)


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    versions = (entry.version for entry in imports if entry.domain in STANDARD_DOMAINS)
    opset, latest = max(versions, default=default), onnx.defs.onnx_opset_version()
    if not 1 <= opset <= latest:
        raise UnsupportedError(
            f"the model uses ONNX opset {opset}; convert it to one from {FIRST_OPSET} to {latest}"
        )
    return opset


def with_attributes(
    proto: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """A node of a function, with its references to the call's attributes filled in or dropped."""
    result = onnx.NodeProto()
    result.CopyFrom(proto)
    result.ClearField("attribute")
    for attribute in proto.attribute:
        source = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None and source.type != onnx.AttributeProto.UNDEFINED:
            require(isinstance(attribute.name, str), "an attribute's name is not text")
            result.attribute.append(source)
            result.attribute[-1].name = attribute.name
    return result


def typed_like(schema: Any, operands: Sequence[Value | None], result: int) -> Value | None:
    """The operand whose type a result shares. The first stands in for one that is left out."""
    variable = schema.outputs[min(result, len(schema.outputs) - 1)].type_str
    alike = [at for at, entry in enumerate(schema.inputs) if entry.type_str == variable]
    given = (x for at, x in enumerate(operands) if x and at in alike)
    return next(given, operands[0] if alike else None)


def initializers(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    return {
        **{tensor.name: tensor for tensor in graph.initializer},
        **{tensor.values.name: tensor for tensor in graph.sparse_initializer},
    }


def subgraphs(proto: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in proto.attribute if attribute.HasField("g")]


def _inputs(proto: onnx.NodeProto) -> tuple[str, ...]:
    captured: dict[str, None] = {}
    graphs = subgraphs(proto) if proto.op_type in GRAPH_ATTRIBUTES else []
    for graph in graphs:
        own = {name for node in graph.node for name in node.output} | {""}
        own |= initializers(graph).keys() | {entry.name for entry in graph.input}
        read = [*(name for node in graph.node for name in _inputs(node))]
        read += [entry.name for entry in graph.output]
        captured |= dict.fromkeys(name for name in read if name not in own)
    return (*proto.input, *captured)


@lru_cache(maxsize=1024)
def _defaults(kind: str, opset: int) -> dict[str, Any]:
    if not onnx.defs.has(kind, opset):
        return {}
    attributes = onnx.defs.get_schema(kind, opset).attributes
    return {name: _plain(a.default_value) for name, a in attributes.items() if a.default_value.type}


def _plain(attribute: onnx.AttributeProto) -> object:
    """The attribute's value, with a list as a tuple and a string as text."""
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return tuple(value) if isinstance(value, list) else value
