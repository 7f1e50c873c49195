"""Runs a piece with the very roundings of an arithmetic, whose errors a real run then shares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import exact
from twinfer.numpy_backend.operators.elementwise import with_stored_parameters
from twinfer_harness.diffs.values.float32 import peak
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.decisions import decides
from twinfer_harness.diffs.values.sampling.ensemble import scaling_reader
from twinfer_harness.diffs.values.sampling.half_sums import Order, is_long_sum, summed_in_half
from twinfer_harness.diffs.values.sampling.machines import holds, nearest, overflowed
from twinfer_harness.results.arithmetic import FORMATS, HALF, SINGLE, Arithmetic, Format

_STEP_STARTS = (ops.Filter, ops.MatMul, ops.Pool, ops.Softmax, ops.Normalize, ops.Reduce, ops.Pad)
"""A runtime that fuses still stores what these read."""


@dataclass(frozen=True)
class Habit:
    """One of the usual ways to put an arithmetic into practice."""

    rounding: Callable[[Array, Format], Array] = nearest
    folds: bool = False
    """Weights are scaled by a batch norm before they are rounded."""
    depth: float = 0
    """The inputs and results of so many products in a row are rounded too, beside all weights."""
    rounds_inputs: bool = True
    rounds_constants: bool = False
    """Biases and the like are stored in 16 bits, as weights are."""
    stores_all: bool = False
    """Nothing is fused, so each primitive's result is rounded."""
    spared: frozenset[str] = frozenset()
    """The products that TF32 leaves alone or, in 16 bits, that are fused and not stored."""
    splits_bias: bool = False
    """A convolution's sums are stored before the bias is added, as PyTorch does.

    The bias then loses the same bits to every sum of a size.
    """
    half_sums: Order | None = None
    stretch: float = 1.0
    """Any other than 1 makes a decoy. It rounds as a `Machine` does: its half sums, or else all."""

    def rounded(self, x: Array, format_: Format) -> Array:
        y = self.rounding(x, format_)
        if self.stretch == 1 or self.half_sums:
            return y
        elsewhere = self.rounding(np.multiply(x, self.stretch, dtype=np.float64), format_)
        return np.where(y == x, x, np.divide(elsewhere, self.stretch, dtype=np.float64))


def replica(
    piece: Piece, known: Mapping[str, Array], arithmetic: Arithmetic, habit: Habit
) -> Array:
    """The target, with the roundings of `habit` and no others."""
    network, stores = piece.network, arithmetic.stores != SINGLE
    stored = _stored_tensors(piece, set(habit.spared)) if stores else set()
    if habit.stores_all:
        stored = {node.output for node in piece.nodes} - {piece.target}
    depths: dict[str, int] = {}
    """For what follows a product, how many in a row have rounded."""

    def factor(node: Node, at: int, x: Array) -> Array:
        name = node.inputs[at]
        if name in network.constants:
            if not (habit.folds and at):
                return habit.rounded(x, arithmetic.factors)
            gain = _folded_gain(network, node)
            return np.asarray(habit.rounded(x * gain, arithmetic.factors) / gain)
        rounds = not stores if name in depths else habit.rounds_inputs
        is_tracked = habit.depth and depths.get(name, 0) <= habit.depth
        return habit.rounded(x, arithmetic.factors) if rounds and is_tracked else x

    def constant(node: Node, at: int, x: Array) -> Array:
        is_factor = isinstance(node.op, ops.Filter | ops.MatMul) and at < 2
        rounds = node.inputs[at] in network.constants and x.dtype.kind == "f" and not is_factor
        return habit.rounded(x, arithmetic.stores) if rounds else x

    def compute(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        is_product = isinstance(node.op, ops.Filter | ops.MatMul) and operands[0].dtype.kind == "f"
        rounds = is_product and node.output not in habit.spared
        depth = rounds + max(depths.get(x, 0) for x in node.inputs)
        if is_product or not depths.keys().isdisjoint(node.inputs):
            depths[node.output] = depth
        if rounds or (is_product and stores):
            operands = [factor(node, 0, operands[0]), factor(node, 1, operands[1]), *operands[2:]]
        if habit.rounds_constants:
            operands = [constant(node, at, x) for at, x in enumerate(operands)]
        if habit.splits_bias and is_product and operands[2:]:
            y = _bias_added_apart(node.op, operands, arithmetic.stores)
        elif habit.half_sums and is_long_sum(node.op, operands):
            y = summed_in_half(node.op, operands, habit.half_sums, habit.stretch)
        else:
            (y,) = exact_results(network, node, operands)
        if node.output in stored and 0 < depth <= habit.depth and y.dtype.kind == "f":
            y = habit.rounded(y, arithmetic.stores)
        return [y]

    return piece.run(known, compute)


def exact_target(piece: Piece, known: Mapping[str, Array]) -> Array:
    return piece.run(known, lambda node, operands: exact_results(piece.network, node, operands))


def exact_decisions(piece: Piece, known: Mapping[str, Array]) -> dict[str, Array]:
    """The results of the piece's quantisers, comparisons and ranks, where nothing is rounded."""
    decided: dict[str, Array] = {}

    def compute(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        (y,) = exact_results(piece.network, node, operands)
        if decides(piece.network, node):
            decided[node.output] = y
        return [y]

    if any(decides(piece.network, node) for node in piece.nodes):
        piece.run(known, compute)
    return decided


def _stored_tensors(piece: Piece, fused: set[str]) -> set[str]:
    """Those that start a step or must wait for a later product, unless they follow the `fused`."""
    stored: set[str] = set()
    latest: dict[str, int] = {}
    """The position of the last product that each tensor follows from."""
    for position, node in enumerate(piece.nodes):
        is_product = isinstance(node.op, ops.Filter | ops.MatMul)
        last = max(latest.get(name, -1) for name in node.inputs)
        latest[node.output] = position if is_product else last
        if isinstance(node.op, _STEP_STARTS):
            stored.update(node.inputs)
        else:
            stored.update(name for name in node.inputs if latest.get(name, -1) < last)
        if isinstance(node.op, ops.Concat):
            stored.add(node.output)
        if not is_product and node.inputs[0] in fused:
            fused.add(node.output)
    return stored - fused - {piece.target}


def _bias_added_apart(op: ops.Op, operands: Sequence[Array], format_: Format) -> Array:
    assert isinstance(op, ops.Filter)
    bias = operands[2].reshape(op.layout.pack(1, -1, (1,) * len(op.window.kernel)))
    (sums,) = exact(op, operands[:2])
    return nearest(nearest(sums, format_) + nearest(bias, format_), format_)


def half_overflow(piece: Piece, known: Mapping[str, Array], got: Array) -> str:
    """Where exact values first leave the range of half precision, if `got` looks as if they had."""
    if got.dtype.kind != "f":
        return ""
    is_ordinary = (np.isfinite(got) & (np.abs(got) != 65504)).all()
    if is_ordinary and not (piece.arithmetic.stores == HALF or holds(HALF, got)):
        return ""
    found: list[str] = []
    too_large: set[str] = set()

    def compute(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        (y,) = exact_results(piece.network, node, operands)
        is_first = too_large.isdisjoint(node.inputs)
        sources = [(name, x) for name, x in zip(node.inputs, operands) if name in piece.sources]
        for name, x in [(node.output, y), *sources]:
            if piece.network.types[name].dtype in FORMATS and peak(x) >= HALF.overflow:
                too_large.add(node.output)
                if is_first:
                    found.append(f"{name!r} reaches {peak(x):.6g} at {node}, beyond 65,504")
                break
        return [y]

    expected = piece.run(known, compute)
    if not found or (is_ordinary and not _is_due_to_overflow(piece, known, got, expected)):
        return ""
    more = f", and so do {len(found) - 1} later tensors" if found[1:] else ""
    return f"overflow, if it ran in half precision: {found[0]}{more}"


def _is_due_to_overflow(
    piece: Piece, known: Mapping[str, Array], got: Array, expected: Array
) -> bool:
    """An infinity may leave no trace, as a variance does that a batch norm divides by."""

    def compute(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        read = [overflowed(x, HALF) if x.dtype.kind == "f" else x for x in operands]
        return exact_results(piece.network, node, read)

    left, error = (np.linalg.norm(got - y) for y in (piece.run(known, compute), expected))
    return bool(left < error / 4)


def exact_results(network: Network, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
    return exact(with_stored_parameters(node.op, network.types[node.inputs[0]].dtype), operands)


def _folded_gain(network: Network, node: Node) -> Array:
    """What a batch norm after the node multiplies its weights by."""
    reader = scaling_reader(network, node)
    if reader is None or not isinstance(reader.op, ops.BatchNorm):
        return np.ones(())
    gamma, _, _, variance = (network.constants[x].astype(np.float64) for x in reader.inputs[1:])
    gain, weights = gamma / np.sqrt(variance + reader.op.epsilon), network.types[node.inputs[1]]
    if gain.size != weights.shape[0]:
        return np.ones(())
    return np.where(gain == 0, 1, gain).reshape(-1, *(1,) * (weights.rank - 1))
