"""Variables. While a model is imported, each is just the tensor that was assigned to it last."""

from collections.abc import Mapping

import numpy as np
import tflite

from twinfer.errors import UnsupportedError
from twinfer.graph.ops import Function
from twinfer.graph.ops.base import require
from twinfer.graph.types import Array
from twinfer.importers.folding import FoldingBuilder
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

KINDS = ("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE")


class Variables:
    """A handle is a constant number, so it passes through branches and loops like any tensor."""

    def __init__(self, builder: FoldingBuilder) -> None:
        self._builder = builder
        self._names: list[str] = []
        """By the number of the handle."""
        self.values: dict[str, Value] = {}

    @property
    def lowerings(self) -> Mapping[str, Lowering]:
        """`CALL_ONCE` gives the first values, so it has been dealt with before any other node."""
        return dict(zip(KINDS, (self._assign, lambda node: [], self._read, self._handle)))

    def constants(self) -> dict[str, Array]:
        if not all(x.is_constant for x in self.values.values()):
            raise UnsupportedError("the first value of a variable is not a constant")
        return {name: self._builder.constants[x.name] for name, x in self.values.items()}

    def _handle(self, node: TfliteNode) -> Value:
        options = node.options(tflite.VarHandleOptions)
        parts = filter(None, (b"variable", options.Container(), options.SharedName()))
        if (name := b"/".join(parts).decode(errors="replace")) not in self._names:
            self._names.append(name)
        return Value.of(self._builder, np.array(self._names.index(name), np.int32))

    def _assign(self, node: TfliteNode, handle: Value, x: Value) -> list[Value]:
        """A copy is kept, since a node that gives `x` as its result may yet rename it."""
        self.values[self._name(handle)] = x.map(Function.COPY)
        return []

    def _read(self, node: TfliteNode, handle: Value) -> Value:
        name = self._name(handle)
        require(name in self.values, f"{name!r} has not been given a value")
        return self.values[name].map(Function.COPY)

    def _name(self, handle: Value) -> str:
        number = handle.integer("a handle")
        require(0 <= number < len(self._names), "its operand is no variable's handle")
        return self._names[number]
