"""Builds a `Network` node by node, checking types as it goes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from twinfer.errors import GraphError
from twinfer.graph.lengths import as_extent
from twinfer.graph.network import Network, Node
from twinfer.graph.ops import Op
from twinfer.graph.types import Array, Quantization, TensorType


class NetworkBuilder:
    """Tensors are named by strings: each method returns the names of those that it makes."""

    def __init__(self) -> None:
        self.types: dict[str, TensorType] = {}
        self.constants: dict[str, Array] = {}
        self._nodes: list[Node] = []
        self._inputs: list[str] = []
        self._outputs: dict[str, str] = {}
        self._suffixes: dict[str, int] = {}

    def input(
        self,
        name: str,
        shape: Iterable[int],
        dtype: DTypeLike = "float32",
        quantization: Quantization | None = None,
    ) -> str:
        declared = TensorType(tuple(map(as_extent, shape)), np.dtype(dtype), quantization)
        if any(extent < 0 for extent in declared.shape):
            raise GraphError(f"input {name!r} has a negative extent: {declared}")
        self._declare([name], [declared])
        self._inputs.append(name)
        return name

    def constant(
        self, value: ArrayLike, name: str | None = None, quantization: Quantization | None = None
    ) -> str:
        """A read-only array is kept as it is; any other value is copied."""
        array = np.asarray(value)
        if array.flags.writeable:
            array = array.copy()
            array.flags.writeable = False
        name = self.fresh_name("constant") if name is None else name
        self._declare([name], [TensorType(array.shape, array.dtype, quantization)])
        self.constants[name] = array
        return name

    def add(self, op: Op, *inputs: str, name: str | None = None, node: str | None = None) -> str:
        """Add a node with one result, called `name`. Reports call the node itself `node`."""
        (result,) = self.add_many(op, *inputs, names=[name], node=node)
        return result

    def add_many(
        self,
        op: Op,
        *inputs: str,
        names: Sequence[str | None] | None = None,
        node: str | None = None,
    ) -> tuple[str, ...]:
        """Add a node with any number of results."""
        try:
            results = op.result_types([self._type_of(name) for name in inputs])
            if names is not None and len(names) != len(results):
                raise GraphError(f"has {len(results)} results, not {len(names)}")
        except GraphError as error:
            where = op.label if node is None else f"{op.label} {node!r}"
            raise GraphError(f"{where}: {error}") from None
        outputs = tuple(
            self.fresh_name(op.label.lower() if node is None else node) if name is None else name
            for name in names or [None] * len(results)
        )
        self._declare(outputs, results)
        self._append(Node(op, inputs, outputs, (outputs[0] if node is None else node,)))
        return outputs

    def set_quantization(self, tensor: str, quantization: Quantization | None) -> None:
        """Say what the integers of `tensor` stand for. No arithmetic depends on it.

        Do so before adding its readers, whose results may inherit it.
        """
        self.types[tensor] = replace(self._type_of(tensor), quantization=quantization)

    def output(self, tensor: str, name: str | None = None) -> None:
        self._type_of(tensor)
        name = tensor if name is None else name
        if name in self._outputs:
            raise GraphError(f"there is already an output called {name!r}")
        self._outputs[name] = tensor

    def build(self) -> Network:
        """The network so far, less the constants that nothing reads."""
        if not self._outputs:
            raise GraphError("the network has no output")
        read = {name for node in self._nodes for name in node.inputs} | {*self._outputs.values()}
        constants = {name: array for name, array in self.constants.items() if name in read}
        types = {
            name: declared
            for name, declared in self.types.items()
            if name in constants or name not in self.constants
        }
        return Network(
            tuple(self._nodes),
            MappingProxyType(types),
            MappingProxyType(constants),
            tuple(self._inputs),
            MappingProxyType(dict(self._outputs)),
        )

    def fresh_name(self, stem: str) -> str:
        """A tensor name that is not in use."""
        while True:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}#{self._suffixes[stem]}"
            if name not in self.types:
                return name

    def _append(self, node: Node) -> None:
        self._nodes.append(node)

    def _type_of(self, name: str) -> TensorType:
        if name not in self.types:
            raise GraphError(f"there is no tensor called {name!r}")
        return self.types[name]

    def _declare(self, names: Sequence[str], types: Sequence[TensorType]) -> None:
        seen: set[str] = set()
        for name in names:
            if name in self.types or name in seen:
                raise GraphError(f"there is already a tensor called {name!r}")
            seen.add(name)
        self.types.update(zip(names, types))
