"""The mutable graph on which a rewrite works."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from types import MappingProxyType
from typing import NamedTuple

from twinfer.compiler.passes import axes, moves
from twinfer.compiler.passes.moves import Move
from twinfer.graph.network import Derivation, Network, Node
from twinfer.graph.ops import Op, Reorder, Reshape
from twinfer.graph.types import Array, Quantization, TensorType

_TENSOR_MARK, _CONSTANT_MARK = "@", "@const"
"""A new name is a stem, one of these, and a number."""


class Fold(NamedTuple):
    """A convolution's parameters before rounding: `weights` × `scale`, and `bias`."""

    weights: Array
    scale: Array
    bias: Array


@dataclass(eq=False)
class Layer:
    """A node under revision. Change its operands only through the draft."""

    op: Op
    inputs: list[str]
    outputs: tuple[str, ...]
    origin: set[str]
    fold: Fold | None = None

    @property
    def output(self) -> str:
        (name,) = self.outputs
        return name


class Draft:
    """A network under revision, which starts with its tensors but none of its nodes.

    Add layers, `close` it with the outputs, edit it, and take the `network`. An edit costs only
    as much as it touches, and removes the layers that it leaves unread.
    """

    def __init__(self, network: Network) -> None:
        self.types = dict(network.types)
        self.constants = dict(network.constants)
        self.producers: dict[str, Layer] = {}
        self._base = network
        self._derivations = dict(network.derivations)
        self._outputs: dict[str, str] = {}
        # Dictionaries of None are sets that keep their order, so rewrites are deterministic.
        self._layers: dict[Layer, None] = {}
        self._uses: dict[str, dict[tuple[Layer, int], None]] = defaultdict(dict)
        self._bindings: dict[str, list[str]] = defaultdict(list)
        self._siblings: dict[tuple[str, Move], dict[Layer, None]] = defaultdict(dict)
        self._moved_constants: dict[tuple[str, Move], str] = {}
        self._edited: list[Layer] = []
        self._disturbed: dict[str, None] = {}
        self._serials = count(1)

    def add(
        self, op: Op, inputs: Sequence[str], outputs: Sequence[str], origin: Iterable[str]
    ) -> None:
        """Add a layer whose outputs are already declared, by the network or by `derive`."""
        layer = Layer(op, list(inputs), tuple(outputs), set(origin))
        self._layers[layer] = None
        self.producers.update(dict.fromkeys(outputs, layer))
        self._link(layer)

    def close(self, outputs: Mapping[str, str]) -> None:
        """Set the graph's outputs, and drop what they do not need."""
        self._outputs = dict(outputs)
        for name, tensor in outputs.items():
            self._bindings[tensor].append(name)
        self._release(list(self.producers))

    def network(self) -> Network:
        known = {frozenset(node.origin): node.origin for node in self._base.nodes}
        ranks = {name: rank for rank, name in enumerate(dict.fromkeys(chain(*known.values())))}

        def listed(origin: set[str]) -> tuple[str, ...]:
            return known.get(frozenset(origin)) or tuple(sorted(origin, key=ranks.__getitem__))

        nodes = tuple(
            Node(layer.op, tuple(layer.inputs), layer.outputs, listed(layer.origin))
            for layer in self._in_order()
        )
        names = [
            *self._base.inputs,
            *(name for node in nodes for name in node.inputs + node.outputs),
            *self._outputs.values(),
        ]
        derived = {n: self._derivations[n] for n in self.producers if n in self._derivations}
        return Network(
            nodes,
            MappingProxyType({name: self.types[name] for name in names}),
            MappingProxyType({n: self.constants[n] for n in names if n in self.constants}),
            self._base.inputs,
            MappingProxyType(dict(self._outputs)),
            MappingProxyType(derived | self._reservations(set(names))),
        )

    def unsettled(self) -> Iterator[Layer]:
        """Every layer, last first, and again whenever an edit may have made it match a pass."""
        self._edited = list(self._layers)
        while self._edited:
            while self._edited:
                layer = self._edited.pop()
                if layer in self._layers:
                    yield layer
            self._edited = [layer for name in self._disturbed for layer, _ in self._uses[name]]
            self._disturbed.clear()

    def sole_reader(self, tensor: str) -> Layer | None:
        """The layer that makes the only use of `tensor`. Being a graph output is a use."""
        if len(self._uses[tensor]) != 1 or self._bindings[tensor]:
            return None
        ((layer, _),) = self._uses[tensor]
        return layer

    def use_count(self, tensor: str) -> int:
        """How many operands and graph outputs `tensor` serves."""
        return len(self._uses[tensor]) + len(self._bindings[tensor])

    def private_producer(self, tensor: str) -> Layer | None:
        """The producer of `tensor`, if that has a sole reader."""
        return self.producers.get(tensor) if self.sole_reader(tensor) else None

    def find_move(self, tensor: str, move: Move) -> Layer | None:
        """The first layer that does `move` to `tensor`, in either spelling."""
        return next(iter(self._siblings[tensor, moves.canonical(move)]), None)

    def derive(self, tensor: str, move: Move) -> str:
        """Declare a new tensor that is to hold `tensor` after `move`."""
        derivation = moves.extended(self._derivations.get(tensor) or Derivation(tensor), move)
        (declared,) = move.result_types([self.types[tensor]])
        name = self._declare(derivation.source, _TENSOR_MARK, declared)
        self._derivations[name] = derivation
        return name

    def inner(self, stem: str, declared: TensorType) -> str:
        """Declare a tensor that stands for none of the model's, so no step may store it."""
        return self._declare(f"{stem}#inner", _TENSOR_MARK, declared)

    def constant(self, stem: str, array: Array, quantization: Quantization | None = None) -> str:
        """Declare a new constant, which takes `array` over."""
        declared = TensorType(array.shape, array.dtype, quantization)
        name = self._declare(stem, _CONSTANT_MARK, declared)
        self._store(name, array)
        return name

    def moved(self, tensor: str, move: Move, origin: Iterable[str], name: str | None = None) -> str:
        """A tensor that holds `tensor` after `move`; a layer is added only if there is none.

        `name` is a declared tensor of that meaning, for such a layer to produce.
        """
        if moves.is_idle(move, self.types[tensor].shape):
            return tensor
        if tensor in self.constants:
            key = tensor, moves.canonical(move)
            if self._moved_constants.get(key) not in self.constants:
                (declared,) = move.result_types([self.types[tensor]])
                array = moves.apply(move, self.constants[tensor])
                self._moved_constants[key] = self.constant(tensor, array, declared.quantization)
            return self._moved_constants[key]
        if sibling := self.find_move(tensor, move):
            sibling.origin.update(origin)
            return sibling.output
        name = self.derive(tensor, move) if name is None else name
        self.add(move, [tensor], [name], origin)
        return name

    def rearranged(
        self, tensor: str, reorder: Reorder, origin: Iterable[str], name: str | None = None
    ) -> str:
        """As `moved`, for an operand that may broadcast, and by a reshape where that will do."""
        declared = self.types[tensor]
        shape = axes.lifted(declared.shape, len(reorder.perm))
        if axes.quantized_per_axis(declared) or not axes.is_reshape(shape, reorder.sources):
            return self.moved(self._reshaped(tensor, Reshape(shape), origin), reorder, origin, name)
        return self._reshaped(tensor, Reshape(axes.permuted(shape, reorder.sources)), origin, name)

    def replace(self, layer: Layer, op: Op, inputs: Sequence[str]) -> None:
        """Have `layer` compute the same tensors in another way."""
        former = layer.inputs
        self._unlink(layer)
        layer.op, layer.inputs = op, list(inputs)
        self._link(layer)
        self._disturbed.update(dict.fromkeys(layer.outputs))
        self._release(former)

    def redirect(self, tensor: str, equal: str) -> None:
        """Hand every use of `tensor` to `equal`, which holds the same elements."""
        for layer, slot in self._uses.pop(tensor, {}):
            if isinstance(layer.op, Move):
                del self._siblings[tensor, moves.canonical(layer.op)][layer]
            layer.inputs[slot] = equal
            self._link_operand(layer, slot)
            self._edited.append(layer)
        for name in self._bindings.pop(tensor, []):
            self._outputs[name] = equal
            self._bindings[equal].append(name)
        self._release([tensor])

    def freeze(self, layer: Layer, result: Array) -> None:
        """Put a constant in the place of `layer`."""
        self._store(layer.output, result)
        self._disturbed[layer.output] = None
        self._remove(layer)
        self._release(layer.inputs)

    def _reshaped(
        self, tensor: str, reshape: Reshape, origin: Iterable[str], name: str | None = None
    ) -> str:
        """As `moved`, but never one reshape on top of another."""
        producer = self.producers.get(tensor)
        if reshape.shape != self.types[tensor].shape and producer and type(producer.op) is Reshape:
            tensor, origin = producer.inputs[0], producer.origin.union(origin)
        return self.moved(tensor, reshape, origin, name)

    def _declare(self, stem: str, mark: str, declared: TensorType) -> str:
        while True:
            name = f"{stem.partition(_TENSOR_MARK)[0]}{mark}{next(self._serials)}"
            if name not in self.types and name not in self._derivations:
                self.types[name] = declared
                return name

    def _reservations(self, kept: set[str]) -> dict[str, Derivation]:
        """The model's dropped names that a later rewrite might coin, each derived from itself."""
        base = self._base
        return {
            name: Derivation(name)
            for name in chain(base.types, base.derivations)
            if _TENSOR_MARK in name
            and name not in kept
            and base.derivation(name).source == name
            and not (_CONSTANT_MARK in name and name in base.constants)
        }

    def _store(self, name: str, array: Array) -> None:
        array.flags.writeable = False
        self.constants[name] = array

    def _link(self, layer: Layer) -> None:
        for slot in range(len(layer.inputs)):
            self._link_operand(layer, slot)
        self._edited.append(layer)

    def _link_operand(self, layer: Layer, slot: int) -> None:
        self._uses[layer.inputs[slot]][layer, slot] = None
        if isinstance(layer.op, Move):
            self._siblings[layer.inputs[slot], moves.canonical(layer.op)][layer] = None

    def _unlink(self, layer: Layer) -> None:
        for slot, tensor in enumerate(layer.inputs):
            del self._uses[tensor][layer, slot]
        if isinstance(layer.op, Move):
            del self._siblings[layer.inputs[0], moves.canonical(layer.op)][layer]

    def _remove(self, layer: Layer) -> None:
        self._unlink(layer)
        del self._layers[layer]
        for name in layer.outputs:
            del self.producers[name]

    def _is_read(self, tensor: str) -> bool:
        return bool(self._uses[tensor] or self._bindings[tensor])

    def _release(self, tensors: Iterable[str]) -> None:
        """Follow up on tensors that have lost a reader."""
        pending = list(tensors)
        while pending:
            tensor = pending.pop()
            if len(self._uses[tensor]) == 1:
                self._disturbed[tensor] = None
            if self._is_read(tensor):
                continue
            self.constants.pop(tensor, None)
            producer = self.producers.get(tensor)
            if producer and not any(map(self._is_read, producer.outputs)):
                self._remove(producer)
                pending += producer.inputs

    def _in_order(self) -> Iterable[Layer]:
        """The layers as they were added, each preceded by the later ones that it needs."""
        done: dict[Layer, None] = {}
        stack = list(reversed(self._layers))
        while stack:
            layer = stack.pop()
            if layer in done:
                continue
            sources = map(self.producers.get, reversed(layer.inputs))
            if missing := [source for source in sources if source and source not in done]:
                stack += [layer, *missing]
            else:
                done[layer] = None
        return done
