"""Runs pieces exactly and on several imagined machines, in step with each other."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from twinfer.errors import OperandError
from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import OPERATORS, exact
from twinfer.numpy_backend.operators.domains import require_defined
from twinfer.numpy_backend.operators.elementwise import with_stored_parameters
from twinfer_harness.diffs.values.bounds.movement import Rearrangement, only_moves
from twinfer_harness.diffs.values.evidence import blindness
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling import decisions
from twinfer_harness.diffs.values.sampling.deviations import disturbance
from twinfer_harness.diffs.values.sampling.machines import BATCH, Held, Machine, overflowed
from twinfer_harness.results.arithmetic import (
    BRAIN_FLOAT,
    FORMATS,
    HALF,
    SINGLE,
    Arithmetic,
    Format,
    coarsest,
)

_RELU = ops.Elementwise(Function.CLAMP, (0.0, math.inf))
_SELECTIONS = {
    *(Function.MAX, Function.MIN, Function.CLAMP, Function.WHERE, Function.ABS, Function.NEG),
    *(Function.FLOOR, Function.ROUND),
}


@dataclass(frozen=True)
class Ensemble:
    """One tensor: its exact value, and what each machine holds. Those may be one array."""

    exact: Array
    held: list[Held]
    blindness: str = ""
    """Why a fault in a node before it could not show, if that is so."""
    has_tipped: bool = False
    """A machine has decided otherwise, here or earlier."""

    @property
    def samples(self) -> list[Array]:
        return [each.value for each in self.held]

    @property
    def is_exact(self) -> bool:
        return all(each.numbers is self.exact for each in self.held)


def selects(network: Network, node: Node) -> bool:
    """Whether the node's result needs no rounding if its operands need none."""
    op = node.op
    if isinstance(op, ops.Elementwise) and op.function in _SELECTIONS:
        return True
    if isinstance(op, ops.Reduce):
        return op.reduction in (Reduction.MAX, Reduction.MIN)
    return isinstance(op, ops.MaxPool) or only_moves(op, network.types[node.inputs[0]].dtype)


def _ignores_scale(op: ops.Op) -> bool:
    """Whether operands that are all scaled alike give the result scaled so."""
    if isinstance(op, ops.Pad):
        return op.value == 0
    return op == _RELU or isinstance(op, ops.MaxPool | ops.Concat | ops.Slice | Rearrangement)


def _may_stay_wide(op: ops.Op, format_: Format) -> bool:
    """A fused norm keeps its mean in float32, with an error that 16 bits would round away."""
    return isinstance(op, ops.Reduce) and format_ != SINGLE


def store_format(network: Network, name: str, arithmetic: Arithmetic) -> Format | None:
    """What a tensor may be rounded to, or None if it holds no floats."""
    own = FORMATS.get(network.types[name].dtype)
    coarser = own and coarsest(own, arithmetic.stores)
    if own == HALF and coarser == BRAIN_FLOAT:
        # It still underflows as a half does.
        return replace(BRAIN_FLOAT, smallest=HALF.floor / BRAIN_FLOAT.unit)
    return coarser


def scaling_reader(network: Network, node: Node) -> Node | None:
    """The node after a convolution that a runtime may fold into its weights, before it rounds."""
    readers = network.readers[node.output]
    if not isinstance(node.op, ops.Filter) or len(readers) != 1:
        return None
    (reader,) = readers
    scales = isinstance(reader.op, ops.BatchNorm) or reader.op == ops.Elementwise(Function.MUL)
    varying = [name for name in reader.inputs if name not in network.constants]
    return reader if scales and varying == [node.output] else None


@dataclass
class Sampler:
    """Gives the samples of a piece. Those of `pieces` that share nodes with it share the run."""

    known: Mapping[str, Array]
    arithmetic: Arithmetic
    pieces: Iterable[Piece] = ()
    unrounded: Container[str] = ()
    """Known tensors that the runtime may have kept wider than it dumped them."""
    progress: Callable[[int, int], None] = lambda done, total: None
    _users: dict[Node, list[Piece]] = field(default_factory=dict)
    _waiting: dict[tuple[str, int], Ensemble] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for piece in self.pieces:
            for node in piece.nodes:
                self._users.setdefault(node, []).append(piece)

    def draw(self, piece: Piece, batch: int) -> Ensemble:
        if (piece.target, batch) not in self._waiting:
            group = {
                user.target: user for node in piece.nodes for user in self._users.get(node, ())
            }
            machines = [Machine.numbered(batch * BATCH + i) for i in range(BATCH)]
            run = _Run(piece, self.known, self.arithmetic, self.unrounded, machines)
            targets = run.targets(group | {piece.target: piece}, self.progress)
            self._waiting.update({(name, batch): found for name, found in targets.items()})
        return self._waiting.pop((piece.target, batch))


class _Run:
    def __init__(
        self,
        piece: Piece,
        known: Mapping[str, Array],
        arithmetic: Arithmetic,
        unrounded: Container[str],
        machines: Sequence[Machine],
    ) -> None:
        self._piece, self._network, self._known = piece, piece.network, known
        self._arithmetic, self._unrounded, self._machines = arithmetic, unrounded, machines

    def targets(
        self, pieces: Mapping[str, Piece], progress: Callable[[int, int], None]
    ) -> dict[str, Ensemble]:
        """Later nodes read a known target as it was dumped, and not as it was sampled."""
        nodes = {node.output: node for piece in pieces.values() for node in piece.nodes}
        sources = {name for piece in pieces.values() for name in piece.sources}
        reads = Counter(name for node in nodes.values() for name in node.inputs)
        live: dict[str, Ensemble] = {}
        found = {name: self._source(name) for name, piece in pieces.items() if not piece.nodes}
        for done, name in enumerate(sorted(nodes, key=self._network.positions.__getitem__)):
            node = nodes[name]
            operands = [None if x in sources else live[x] for x in node.inputs]
            reads.subtract(node.inputs)
            ended = {x: live.pop(x) for x in set(node.inputs) if x in live and not reads[x]}
            result = self._step(node, operands, [ended[x] for x in ended if x not in pieces])
            if name in pieces:
                found[name] = result
            if reads[name] and name not in sources:
                live[name] = result
            progress(done + 1, len(nodes))
        return found

    def _source(self, name: str) -> Ensemble:
        value = self._known[name]
        return Ensemble(value, [self._read(machine, name, value) for machine in self._machines])

    def _read(self, machine: Machine, name: str, value: Array) -> Held:
        format_ = store_format(self._network, name, self._arithmetic)
        if format_ and name in self._unrounded:
            return machine.rounded(value, format_)
        if format_ and format_ != FORMATS[self._network.types[name].dtype]:
            return machine.stored(value, format_)
        return Held(value)

    def _step(
        self, node: Node, live: Sequence[Ensemble | None], spent: Sequence[Ensemble]
    ) -> Ensemble:
        """`live` has None for each known operand, which a machine rounds only as it reads it.

        Nothing reads those that are `spent` again, so each of their samples is freed once used.
        """
        op = with_stored_parameters(node.op, self._network.types[node.inputs[0]].dtype)
        values = [x.exact if x else self._known[name] for name, x in zip(node.inputs, live)]
        y = _defined(node, op, values)
        blind = next((x.blindness for x in live if x and x.blindness), "")
        blind = blind or blindness(self._network, node, values, y)
        format_ = store_format(self._network, node.output, self._arithmetic)
        rounds = bool(format_) and not selects(self._network, node)
        disturb = disturbance(op, values, y, self._arithmetic) if rounds else None
        requantizes = self._arithmetic.any_rounding and decisions.requantizes(self._piece, node)
        reaches = self._doubts(node, live)

        if isinstance(op, ops.Filter | ops.MatMul) and format_:
            values[1] = values[1].astype(np.float64, copy=False)  # Once, for all the machines.

        def taken(lane: int) -> list[Held]:
            held = [x.held[lane] if x else Held(value) for x, value in zip(live, values)]
            for x in spent:
                x.held[lane] = Held(x.exact)
            return held

        def computed(machine: Machine, operands: list[Array]) -> Array:
            operands = self._as_read(machine, node, operands, live)
            operands = decisions.pushed(machine, op, operands, reaches)
            is_same = all(a is b for a, b in zip(operands, values))
            sample = y if is_same else exact(op, operands)[0]
            return decisions.requantized(machine, node, operands, sample) if requantizes else sample

        def run(lane: int, machine: Machine) -> Held:
            is_stretched = all(x and x.held[lane].stretch == machine.stretch for x in live)
            if _ignores_scale(op) and is_stretched:
                numbers = OPERATORS[type(op)](op, *(x.numbers for x in taken(lane)))
                return Held(np.asarray(numbers), machine.stretch)
            sample = computed(machine, [x.value for x in taken(lane)])
            if disturb and format_ and _may_stay_wide(op, format_):
                return Held(np.asarray(disturb(machine, stored(machine, sample, format_).value)))
            if disturb:
                sample = np.asarray(disturb(machine, sample))
            return stored(machine, sample, format_) if format_ and rounds else Held(sample)

        def stored(machine: Machine, sample: Array, format_: Format) -> Held:
            if self._network.types[node.output].dtype == np.float16:
                return Held(overflowed(machine.stored(sample, format_).value, HALF))
            return machine.stored(sample, format_)

        held = [run(*each) for each in enumerate(self._machines)]
        tips = bool(reaches) and not all(np.array_equal(x.value, y, equal_nan=True) for x in held)
        return Ensemble(y, held, blind, tips or any(x.has_tipped for x in live if x))

    def _as_read(
        self, machine: Machine, node: Node, operands: list[Array], live: Sequence[Ensemble | None]
    ) -> list[Array]:
        """The operands, with the roundings that they get on their way into the node."""
        if isinstance(node.op, ops.Gather):
            return operands  # It is cheaper to round the rows that it picks than a whole table.
        read = [
            x if computed else self._read(machine, name, x).value
            for name, x, computed in zip(node.inputs, operands, live)
        ]
        format_ = store_format(self._network, node.inputs[0], self._arithmetic)
        if not format_:
            return read
        if isinstance(node.op, ops.BatchNorm):
            read[1:] = [machine.rounded(x, format_).value for x in read[1:]]
        elif isinstance(node.op, ops.Filter | ops.MatMul):
            factors = coarsest(format_, self._arithmetic.factors)
            if scaling_reader(self._network, node):
                read[1] = machine.rounded(read[1], factors).value
            if factors != format_:
                read[:2] = [machine.stored(x, factors).value for x in read[:2]]
        return read

    def _doubts(self, node: Node, live: Sequence[Ensemble | None]) -> dict[int, Array]:
        """If the node decides, how far each inexact operand is in doubt, by its position."""
        if not decisions.decides(self._network, node):
            return {}
        operands = [x or self._source(name) for name, x in zip(node.inputs, live)]
        values = [x.exact for x in operands]
        return {
            at: decisions.doubt(node.op, values, at, x.samples, self._arithmetic.any_rounding)
            for at, x in enumerate(operands)
            if not x.is_exact
        }


def _defined(node: Node, op: ops.Op, operands: Sequence[Array]) -> Array:
    """The exact result. Raises `OperandError` if an element has none."""
    (y,) = exact(op, operands)
    try:
        if y.size:
            require_defined(op, operands)
    except OperandError as error:
        raise error.at(node.origin) from None
    return y
