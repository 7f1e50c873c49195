"""Makes a loop from a function that describes one trip."""

from collections.abc import Callable, Sequence

from twinfer.graph import ops
from twinfer.importers.folding import FoldingBuilder
from twinfer.importers.recipes.movement import concat, cut, split
from twinfer.importers.value import Value

Trip = Callable[[list[Value], list[Value], Callable[[Value], Value]], Sequence[Value]]
"""Gives the next states from each sequence's present rows and the states.

The third argument brings a tensor from outside the loop into it.
"""


def recur(trip: Trip, sequences: Sequence[Value], states: Sequence[Value]) -> list[Value]:
    """Each state [rows, width] after every trip. What the trips have in common is done once."""
    outer, widths = sequences[0].builder, [state.shape[1] for state in states]
    inner = FoldingBuilder((), outer.limits)
    inner.begin(outer.origin)
    operands: dict[str, Value] = {}
    """What stands outside the loop for a tensor inside it."""

    def declare(x: Value, shape: Sequence[int]) -> Value:
        name = inner.input(inner.fresh_name("operand"), shape, x.dtype)
        operands[name] = x
        return Value(inner, name)

    present = [declare(x, (1, x.shape[2])) for x in sequences]
    state = declare(concat(states, 1), (1, sum(widths)))
    varying = list(operands)
    before = split(state, 1, widths) if len(widths) > 1 else [state]
    inner.output(concat(trip(present, before, lambda x: declare(x, x.shape)), 1).name)
    body = inner.build()

    operands |= {name: Value.of(outer, array) for name, array in body.constants.items()}
    cell = []
    for node in body.nodes:
        if all(name in operands and name not in varying for name in node.inputs):
            first, *others = (operands[name] for name in node.inputs)
            operands.update(zip(node.outputs, first.apply_many(node.op, *others)))
        else:
            cell.append(node)
    read = (name for node in cell for name in node.inputs if name in operands)
    given = list(dict.fromkeys([*varying, *read]))
    names = [*given, *(name for node in cell for name in node.outputs)]
    numbered = tuple((node.op, tuple(map(names.index, node.inputs))) for node in cell)
    first, *others = (operands[name] for name in given)
    trace = first.apply(ops.Recur(numbered, len(sequences)), *others)
    return [
        cut(trace, {2: slice(sum(widths[:at]), sum(widths[: at + 1]))}) for at in range(len(widths))
    ]
