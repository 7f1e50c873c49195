"""A builder that evaluates whatever depends only on constants."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from twinfer.errors import GraphError, OperandError
from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.lengths import present
from twinfer.graph.network import Network, Node
from twinfer.graph.ops.elementwise import TRANSCENDENTALS
from twinfer.graph.types import Array, DType, Quantization, Shape, TensorType
from twinfer.importers.arguments import LONGEST_ATTRIBUTE, Arguments, NeedsInputsError
from twinfer.importers.limits import Limits, admit_memory, admit_op, admit_tensor, enforce
from twinfer.numpy_backend.operators import evaluate

_LONGEST_STEM = 4096
"""Each primitive of a node repeats this much of its name."""
_MOST_TERMS = 2**30
"""A node with more terms in its sums is left for run time, so that it cannot hold up the import."""
_SUMS = (
    ops.AveragePool,
    ops.BatchNorm,
    ops.CumSum,
    ops.Filter,
    ops.MatMul,
    ops.Reduce,
    ops.Resize,
    ops.Softmax,
)


class FoldingBuilder(NetworkBuilder):
    """Folds constants with the reference's operators, and keeps `model_names` free.

    Each tensor and node is held against `limits` before anything is computed for it.
    """

    def __init__(
        self, model_names: Iterable[str], limits: Limits, arguments: Arguments | None = None
    ) -> None:
        super().__init__()
        self.limits = limits
        self._constant_bytes = 0
        self._producers: dict[str, int] = {}
        """The position of the node that computes each tensor."""
        self.arguments = arguments
        self.assumptions: dict[str, bytes] = {}
        self._assumed: dict[str, str] = {}
        """The tensor behind each output that confirms an assumption."""
        self._attributes: dict[str, frozenset[str]] = {}
        """The inputs behind each tensor that follows from short lists of integers alone.

        A caller seldom changes those, so they are compared before a run.
        """
        self.random_tensors: list[str] = []
        self._trips = 0
        self._reordered: dict[tuple[ops.Op, int], Array] = {}
        """By the id of the constant, so that the trips of a loop share their weights."""
        self._model_names = frozenset(model_names)
        self._first_node = 0
        self.origin = ""
        """The model's node that is being lowered."""
        self.keeps_inexact = False
        """A constant that another runtime may round otherwise keeps the node that computes it."""

    def begin(self, origin: str) -> None:
        """Start on the primitives that stand for one node of the model."""
        self.origin = origin
        self._first_node = len(self._nodes)

    def admit(self, shape: Sequence[int], dtype: DType) -> None:
        """For a lowering that is about to make such an array itself."""
        admit_tensor(self.limits, shape, dtype, f"a tensor of node {self.origin!r}")

    def admit_op(self, op: ops.Op, operand: str) -> None:
        admit_op(self.limits, op, self.types[operand], f"node {self.origin!r}")

    def claim(self, tensors: Sequence[str], names: Sequence[str]) -> list[str]:
        """Call the tensors made since `begin` by the model's `names`; any other keeps its own."""
        new: dict[str, str] = {}
        for tensor, name in zip(tensors, names):
            is_new = self._producers.get(tensor, self._first_node) >= self._first_node
            if is_new and tensor not in self._model_names and new.setdefault(tensor, name) == name:
                self.types[name] = self.types.pop(tensor)
                if tensor in self.constants:
                    self.constants[name] = self.constants.pop(tensor)
                if tensor in self._producers:
                    self._producers[name] = self._producers.pop(tensor)
                if tensor in self._attributes:
                    self._attributes[name] = self._attributes.pop(tensor)

        def renamed(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(new.get(name, name) for name in names)

        self._nodes[self._first_node :] = [
            Node(node.op, renamed(node.inputs), renamed(node.outputs), node.origin)
            for node in self._nodes[self._first_node :]
        ]
        self._assumed = dict(zip(self._assumed, renamed([*self._assumed.values()])))
        return list(renamed(tensors))

    def producer(self, tensor: str) -> Node | None:
        return self._nodes[self._producers[tensor]] if tensor in self._producers else None

    def elements(self, tensor: str) -> Array | None:
        """The elements of a constant, or those that a short tensor is assumed to have.

        Raises `NeedsInputsError` if that takes the arguments of a call, and there are none.
        """
        if tensor in self.constants or self.types[tensor].size > LONGEST_ATTRIBUTE:
            return self.constants.get(tensor)
        if self.arguments is None:
            raise NeedsInputsError
        if attributes := [tensor] if tensor in self._inputs else self._attributes.get(tensor):
            self.assumptions |= {x: self._predicted(x).tobytes() for x in sorted(attributes)}
            return self._predicted(tensor)
        if len(self._assumed) < len(self.arguments.found):
            assumed = self.arguments.found[len(self._assumed)]
        else:
            assumed = self._predicted(tensor).tobytes()
        self.assumptions[self._confirmed(tensor, "assumed")] = assumed
        self.constants[tensor] = self.types[tensor].read(assumed)
        return self.constants[tensor]

    def count_trips(self, count: int) -> None:
        """Hold to the limits the trips that loops are about to be unrolled for."""
        self._trips += count
        enforce(self.limits, "max_trips", self._trips, f"with node {self.origin!r}, the model")

    @contextmanager
    def inside(self, name: str) -> Iterator[None]:
        """Lower a node of a subgraph, which reports then name after the node that owns it."""
        owner, self.origin = self.origin, f"{self.origin}/{name}"
        try:
            yield
        finally:
            self.origin = owner

    def formula(self, tensor: str) -> Array | None:
        """The elements of a short list that holds lengths. Only `FormulaBuilder` has any."""
        return None

    def numbers(self, numbers: ArrayLike, dtype: DType) -> str:
        """A tensor that holds these numbers."""
        return self.constant(np.asarray(numbers, dtype))

    def count(self, extent: int) -> str:
        """0, 1, 2 and so on below `extent`, as int64."""
        self.admit([extent], np.dtype(np.int64))
        return self.constant(np.arange(extent, dtype=np.int64))

    def corner(self, shape: Shape, dtype: DType, make: Callable[[Shape], Array]) -> str:
        """A constant whose elements follow from their coordinates, whatever its `shape` is."""
        return self.constant(make(shape))

    def fresh_name(self, stem: str) -> str:
        while (name := super().fresh_name(stem[:_LONGEST_STEM])) in self._model_names:
            pass
        return name

    def input(
        self,
        name: str,
        shape: Iterable[int],
        dtype: DTypeLike = "float32",
        quantization: Quantization | None = None,
    ) -> str:
        declared = self.types[super().input(name, shape, dtype, quantization)]
        if declared.rank <= 1 and declared.size <= LONGEST_ATTRIBUTE and declared.dtype.kind != "f":
            self._attributes[name] = frozenset([name])
        return name

    def constant(
        self, value: ArrayLike, name: str | None = None, quantization: Quantization | None = None
    ) -> str:
        name = super().constant(value, name, quantization)
        self._hold([name])
        return name

    def build(self) -> Network:
        for name, tensor in self._assumed.items():
            self.output(tensor, name)
        for name in self._producers:
            self.constants.pop(name, None)
        network = super().build()
        self._admit_whole(network)
        return network

    def _admit_whole(self, network: Network) -> None:
        admit_memory(self.limits, network)

    def _predicted(self, tensor: str) -> Array:
        """Its elements in the call that the import is for."""
        assert self.arguments
        inputs = self.arguments.inputs({name: present(self.types[name]) for name in self._inputs})
        known = ChainMap(self.constants, inputs)
        return self.arguments.predict(tensor, self._nodes, self._producers, known, self._results)

    def _results(self, op: ops.Op, operands: Sequence[Array]) -> Sequence[Array]:
        return evaluate(op, operands)

    def _confirmed(self, tensor: str, role: str) -> str:
        """The name of a new output, by which a run shows what `tensor` holds."""
        self._assumed[output := self.fresh_name(f"{self.origin}: {role}")] = tensor
        return output

    def _declare(self, names: Sequence[str], types: Sequence[TensorType]) -> None:
        for name, declared in zip(names, types):
            if name in self._model_names:
                admit_tensor(self.limits, declared.shape, declared.dtype, f"tensor {name!r}")
            else:
                self.admit(declared.shape, declared.dtype)
        super()._declare(names, types)

    def _hold(self, constants: Sequence[str]) -> None:
        self._constant_bytes += sum(self.types[name].nbytes for name in constants)
        enforce(self.limits, "max_total_bytes", self._constant_bytes, "the model")

    def _terms(self, node: Node) -> int:
        op, operands = node.op, [self.types[name] for name in node.inputs]
        size = self.types[node.outputs[0]].size
        if isinstance(op, ops.Filter):
            return size * math.prod(operands[1].shape[1:])
        if isinstance(op, ops.Pool):
            return size * math.prod(op.window.kernel)
        return size * operands[0].shape[-1] if isinstance(op, ops.MatMul) else 0

    def _is_inexact(self, node: Node) -> bool:
        op = node.op
        if any(name in self._producers for name in node.inputs):
            return True
        rounds = (
            op.function in TRANSCENDENTALS
            if isinstance(op, ops.Elementwise)
            else isinstance(op, _SUMS)
        )
        return rounds and self.types[node.outputs[0]].dtype in (np.float16, np.float32)

    def _keep(self, node: Node) -> None:
        """Leave a node for run time."""
        enforce(self.limits, "max_nodes", len(self._nodes) + 1, "the model, as primitives,")
        self._producers.update(dict.fromkeys(node.outputs, len(self._nodes)))
        super()._append(node)

    def _append(self, node: Node) -> None:
        self.admit_op(node.op, node.inputs[0])
        folds = all(x in self.constants for x in node.inputs) and self._terms(node) <= _MOST_TERMS
        folds = folds and not isinstance(node.op, ops.Dequantize | ops.Recur)
        if not folds or (self.keeps_inexact and self._is_inexact(node)):
            self._keep(node)
        if not folds:
            self._note_attributes(node)
            return
        if isinstance(node.op, ops.Reorder):
            key = node.op, id(self.constants[node.inputs[0]])
            if key not in self._reordered:
                self._fold(node)
                self._reordered[key] = self.constants[node.output]
            self.constants[node.output] = self._reordered[key]
        else:
            self._fold(node)

    def _note_attributes(self, node: Node) -> None:
        sources = [self._attributes.get(x) for x in node.inputs if x not in self.constants]
        if sources and all(sources):
            behind = frozenset[str]().union(*filter(None, sources))
            self._attributes.update(dict.fromkeys(node.outputs, behind))

    def _fold(self, node: Node) -> None:
        self._hold(node.outputs)
        try:
            results = evaluate(node.op, [self.constants[name] for name in node.inputs])
        except OperandError as error:
            raise GraphError(str(error)) from None
        for name, result in zip(node.outputs, results):
            self.constants[name] = np.asarray(result, order="C")
            self.constants[name].flags.writeable = False
