"""Builds an ONNX graph at random, and knows each tensor's shape on the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from twinfer.graph.types import Array, Shape

_T = TypeVar("_T")
_NEAR_MISS = 0.1
"""How often each detail of a pattern departs from what a fusion expects."""
_IR_VERSION = 10
_COMMUTATIVE = ("Add", "Mul", "Max", "Min")
_AXES_AS_OPERAND = 18
"""From this opset on. ReduceSum has had them so since 13."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    kind: int = onnx.TensorProto.FLOAT

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def described(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, self.kind, self.shape)


class Graph:
    """A node that does not fit its operands raises `onnx.shape_inference.InferenceError`."""

    def __init__(self, rng: np.random.Generator, opset: int) -> None:
        self.rng, self.opset = rng, opset
        self.inputs: dict[Tensor, Array] = {}
        self.results: list[Tensor] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._nodes: list[onnx.NodeProto] = []

    def pick(self, *choices: _T) -> _T:
        return choices[self.rng.integers(len(choices))]

    def maybe(self, probability: float = 0.5) -> bool:
        return bool(self.rng.random() < probability)

    def usually(self, usual: _T, *near_misses: _T) -> _T:
        return self.pick(*near_misses) if self.maybe(_NEAR_MISS) else usual

    def axis(self, x: Tensor) -> int:
        """Any axis, counted from either end."""
        return int(self.rng.integers(-x.rank, x.rank))

    def permutation(self, x: Tensor) -> list[int]:
        return list(map(int, self.rng.permutation(x.rank)))

    def input(self, shape: Sequence[int]) -> Tensor:
        x = Tensor(f"x{len(self.inputs)}", tuple(shape))
        self.inputs[x] = self.noise(shape, self.pick(1, 1, 3))
        return x

    def noise(self, shape: Sequence[int], scale: float = 1) -> Array:
        return np.asarray(self.rng.standard_normal(tuple(shape)) * scale, np.float32)

    def constant(self, value: Any, dtype: type = np.float32) -> Tensor:
        array: Array = np.asarray(value, dtype)
        proto = numpy_helper.from_array(array, f"c{len(self._constants)}")
        self._constants[proto.name] = proto
        return Tensor(proto.name, array.shape, proto.data_type)

    def integers(self, values: Any) -> Tensor:
        return self.constant(values, np.int64)

    def weights(self, *shape: int, terms: int = 1) -> Tensor:
        return self.constant(self.noise(shape, 1 / math.sqrt(terms)))

    def number(self, value: float, x: Tensor) -> Tensor:
        """A scalar to go with `x`, or rarely something that only looks like one."""
        match self.usually("scalar", "other value", "other value", "one element", "row"):
            case "other value":
                return self.constant(value * self.pick(0.5, 1.5, 2) or self.pick(0.5, -1))
            case "one element":
                return self.constant(np.full((1,) * self.pick(1, x.rank, x.rank + 1), value))
            case "row":
                return self.constant(value * (1 + np.arange(x.shape[-1]) % 2))
        return self.constant(value)

    def along(self, x: Tensor, axis: int) -> Tensor:
        """Weights that vary along one axis of `x`, or rarely along others."""
        axis = self.usually(axis, self.axis(x)) % x.rank
        shape = (x.shape[axis], *(1,) * (x.rank - 1 - axis))
        full_rank = (1,) * axis + shape
        return self.weights(
            *self.usually(self.pick(shape, shape, full_rank), (), x.shape, (1, *full_rank))
        )

    def nodes(
        self, kind: str, operands: Sequence[Tensor | None], count: int, **attributes: Any
    ) -> list[Tensor]:
        name = f"{kind.lower()}{len(self._nodes)}"
        outputs = [f"{name}_{index}" for index in range(count)]
        inputs = [x.name if x else "" for x in operands]
        node = helper.make_node(kind, inputs, outputs, name, **attributes)
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(kind, self.opset),
            node,
            {x.name: x.described.type for x in operands if x},
            {name: self._constants[name] for name in inputs if name in self._constants},
            opset_imports=[helper.make_opsetid("", self.opset)],
        )
        results = []
        for output in outputs:
            tensor = inferred[output].tensor_type
            shape = tuple(dimension.dim_value for dimension in tensor.shape.dim)
            if not shape or min(shape) < 1:
                raise onnx.shape_inference.InferenceError(f"{output} has no elements or no axes")
            results.append(Tensor(output, shape, tensor.elem_type))
        self._nodes.append(node)
        self.results += results
        return results

    def __call__(self, kind: str, *operands: Tensor | None, **attributes: Any) -> Tensor:
        return self.nodes(kind, operands, 1, **attributes)[0]

    def binary(self, kind: str, a: Tensor, b: Tensor) -> Tensor:
        """The operands change places freely if that keeps the result, and else rarely."""
        if self.maybe(0.3 if kind in _COMMUTATIVE else _NEAR_MISS / 2):
            a, b = b, a
        return self(kind, a, b)

    def reduce(self, kind: str, x: Tensor, axes: Sequence[int], keepdims: int = 1) -> Tensor:
        if kind == "ReduceSum" or self.opset >= _AXES_AS_OPERAND:
            return self(kind, x, self.integers(axes), keepdims=keepdims)
        return self(kind, x, axes=axes, keepdims=keepdims)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        if -1 not in shape and math.prod(shape) != math.prod(x.shape):
            raise onnx.shape_inference.InferenceError(f"{x.name} does not fill {shape}")
        return self("Reshape", x, self.integers(shape))

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        if x.rank == rank:
            return x
        if x.rank < rank:
            return self.reshape(x, *(1,) * (rank - x.rank), *x.shape)
        return self.reshape(x, -1, *x.shape[x.rank - rank + 1 :])

    def model(self, outputs: Sequence[Tensor]) -> onnx.ModelProto:
        graph = helper.make_graph(
            self._nodes,
            "fuzzed",
            [x.described for x in self.inputs],
            [y.described for y in dict.fromkeys(outputs)],
            list(self._constants.values()),
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
