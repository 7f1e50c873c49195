"""When each tensor is live, and which may be overwritten in place."""

from collections.abc import Mapping, Sequence

from twinfer.backends.plan import Home, Lifetime, PlannedTensor, Step, StepKind
from twinfer.graph import ops


def lifetimes(
    steps: Sequence[Step], tensors: Mapping[str, PlannedTensor], in_place: bool
) -> list[Lifetime]:
    arena = {name: tensor for name, tensor in tensors.items() if tensor.home is Home.ARENA}
    born: dict[str, int] = {}
    dies: dict[str, int] = {}
    for position, step in enumerate(steps):
        for name in step.outputs:
            if name in arena:
                born.setdefault(arena[name].root, position)
        dies.update({arena[x].root: position for x in (*step.inputs, *step.outputs) if x in arena})
    chains = {root: [root] for root in born}
    viewed = {tensor.root for tensor in arena.values() if tensor.parent is not None}
    for position, step in enumerate(steps):
        if not (in_place and _is_elementwise(step)):
            continue
        spent = [name for name in step.inputs if dies.get(name) == position and name not in viewed]
        for result in step.outputs:
            if result not in born or result in viewed:
                continue
            donor = next((x for x in spent if _same_layout(arena[x], arena[result])), None)
            if donor is not None:
                spent.remove(donor)
                chains[result] = chains.pop(donor)
                chains[result].append(result)
    return [Lifetime(tuple(chain), born[chain[0]], dies[chain[-1]]) for chain in chains.values()]


def _is_elementwise(step: Step) -> bool:
    """Such a kernel reads a position of every operand before it writes that position."""
    return step.kind is StepKind.KERNEL and all(
        isinstance(node.op, ops.ELEMENTWISE) for node in step.nodes
    )


def _same_layout(a: PlannedTensor, b: PlannedTensor) -> bool:
    x, y = a.info, b.info
    return (x.shape, x.data_type, x.padding) == (y.shape, y.data_type, y.padding)
