"""A builder that evaluates whatever depends only on constants."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Node
from twinfer.graph.types import Array
from twinfer.importers.arguments import Arguments
from twinfer.numpy_backend.operators import evaluate


class FoldingBuilder(NetworkBuilder):
    """Folds constants with the reference's operators, and keeps `model_names` free."""

    def __init__(self, model_names: Iterable[str], arguments: Arguments | None = None) -> None:
        super().__init__()
        self._arguments = arguments
        self._model_names = frozenset(model_names)
        self._first_node = 0
        self.origin = ""
        """The model's node that is being lowered."""

    def begin(self, origin: str) -> None:
        """Start on the primitives that stand for one node of the model."""
        self.origin = origin
        self._first_node = len(self._nodes)

    def claim(self, tensor: str, name: str) -> str:
        """Call a tensor made since `begin` by the model's `name`; any other keeps its own."""
        if tensor in self._model_names:
            return tensor
        self.types[name] = self.types.pop(tensor)
        if tensor in self.constants:
            self.constants[name] = self.constants.pop(tensor)

        def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(name if other == tensor else other for other in names)

        self._nodes[self._first_node :] = [
            replace(node, inputs=renamed(node.inputs), outputs=renamed(node.outputs))
            for node in self._nodes[self._first_node :]
        ]
        return name

    def producer(self, tensor: str) -> Node | None:
        return next((node for node in reversed(self._nodes) if tensor in node.outputs), None)

    def elements(self, tensor: str) -> Array | None:
        """The elements of a constant, or of a tensor that follows from the call's arguments."""
        if tensor in self.constants or self._arguments is None:
            return self.constants.get(tensor)
        needed, ancestors = {tensor}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                ancestors.append(node)
        given = self._arguments.consult({x: self.types[x] for x in self._inputs if x in needed})
        if given is None:
            return None
        values = self.constants | given
        for node in reversed(ancestors):
            values.update(zip(node.outputs, evaluate(node.op, [values[x] for x in node.inputs])))
        return values[tensor]

    def fresh_name(self, stem: str) -> str:
        while (name := super().fresh_name(stem)) in self._model_names:
            pass
        return name

    def _append(self, node: Node) -> None:
        if not all(name in self.constants for name in node.inputs):
            super()._append(node)
            return
        results = evaluate(node.op, [self.constants[name] for name in node.inputs])
        for name, result in zip(node.outputs, results):
            self.constants[name] = np.asarray(result, order="C")
            self.constants[name].flags.writeable = False
