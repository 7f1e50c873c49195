"""Shortens the axes of an ONNX model, with its weights and inputs, and simplifies its values."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from twinfer.graph.types import Array
from twinfer_harness.runtimes.case import Case
from twinfer_harness.runtimes.files.onnx_file import OnnxModel
from twinfer_harness.search.case import plain_values

_SHAPE_OPERANDS = {"Reshape": 1, "Expand": 1, "Split": 1, "ConstantOfShape": 0, "Resize": 3}
_BIASED = ("Conv", "ConvTranspose", "Gemm")
_MOST_APART = 2
"""Axes of one extent are shortened together, but for this many, or only this many."""


@dataclass(frozen=True)
class Extent:
    """An axis of an array, an element of a shape operand, or a convolution's groups."""

    role: str
    owner: str
    index: int


class Editor:
    """Makes variants of a case. They may be invalid, which the import then says."""

    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, Array]) -> None:
        self._model, self._inputs = model, list(inputs)
        graph = model.graph
        self._arrays = {x.name: numpy_helper.to_array(x) for x in graph.initializer} | dict(inputs)
        self._nodes = []
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._arrays[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            else:
                self._nodes.append(node)
        self.extents = dict(self._extents())

    def ties(self) -> Iterator[tuple[int, frozenset[Extent]]]:
        """Extents that may have to shrink in step, each set with the one that divides them all."""
        lengths = sorted(set(self.extents.values()) - {-1, 0, 1}, reverse=True)
        equal = {n: frozenset(x for x in self.extents if self.extents[x] == n) for n in lengths}
        yield from equal.items()
        for length in lengths:
            multiples = frozenset(x for x, n in self.extents.items() if n > 0 and n % length == 0)
            if multiples != equal[length]:
                yield length, multiples
        for count, length in itertools.product(range(1, _MOST_APART + 1), lengths):
            for few in map(
                frozenset, itertools.combinations(sorted(equal[length], key=str), count)
            ):
                if few != equal[length]:
                    yield from ((length, few), (length, equal[length] - few))

    def shortened(self, tied: Collection[Extent], old: int, new: int) -> Case:
        arrays, groups = dict(self._arrays), {}
        for extent in tied:
            length = self.extents[extent] * new // old
            if extent.role == "axis":
                arrays[extent.owner] = arrays[extent.owner].take(range(length), extent.index)
            elif extent.role == "element":
                arrays[extent.owner] = arrays[extent.owner].copy()
                arrays[extent.owner][extent.index] = length
            else:
                groups[extent.owner] = length
        nodes = [_refitted(node, arrays, groups) for node in self._nodes]
        return self._case(nodes, arrays)

    def simplifications(self) -> Iterator[Case]:
        """Each lacks one bias, or has plainer numbers in one array."""
        for at, node in enumerate(self._nodes):
            if node.op_type in _BIASED and len(node.input) == 3:
                unbiased = onnx.NodeProto()
                unbiased.CopyFrom(node)
                del unbiased.input[2]
                yield self._case(
                    [*self._nodes[:at], unbiased, *self._nodes[at + 1 :]], self._arrays
                )
        for name, array in self._arrays.items():
            plain = plain_values(array)
            is_a_setting = array.size == 1 and name not in self._inputs
            if not (is_a_setting or plain.tobytes() == array.tobytes()):
                yield self._case(self._nodes, self._arrays | {name: plain})

    def _extents(self) -> Iterator[tuple[Extent, int]]:
        shapes = set()
        for node in self._nodes:
            at = _SHAPE_OPERANDS.get(node.op_type, len(node.input))
            shapes.update(node.input[at : at + 1])
            for attribute in node.attribute:
                if attribute.name == "group":
                    yield Extent("groups", node.output[0], 0), attribute.i
        for name, array in self._arrays.items():
            if name in shapes and array.ndim == 1:
                yield from ((Extent("element", name, at), int(n)) for at, n in enumerate(array))
            else:
                yield from ((Extent("axis", name, at), n) for at, n in enumerate(array.shape))

    def _case(self, nodes: list[onnx.NodeProto], arrays: Mapping[str, Array]) -> Case:
        """Its outputs have no types until it is `fixed`."""
        old = self._model
        inputs = {name: np.array(arrays[name]) for name in self._inputs}
        graph = helper.make_graph(
            nodes,
            old.graph.name,
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
                )
                for name, x in inputs.items()
            ],
            [onnx.ValueInfoProto(name=entry.name) for entry in old.graph.output],
            [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in inputs],
            sparse_initializer=old.graph.sparse_initializer,
        )
        model = onnx.ModelProto(
            ir_version=old.ir_version,
            opset_import=old.opset_import,
            functions=old.functions,
            graph=graph,
        )
        return Case(OnnxModel(model), inputs)


def _refitted(
    node: onnx.NodeProto, arrays: Mapping[str, Array], groups: Mapping[str, int]
) -> onnx.NodeProto:
    """A convolution's attributes follow its weights."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    weights = arrays.get(node.input[1]) if node.op_type in ("Conv", "ConvTranspose") else None
    for attribute in copy.attribute:
        if attribute.name == "group":
            attribute.i = groups.get(node.output[0], attribute.i)
        elif attribute.name == "kernel_shape" and weights is not None:
            attribute.ints[:] = weights.shape[2:]
    return copy
