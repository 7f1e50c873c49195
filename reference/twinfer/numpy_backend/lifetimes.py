"""The reference's lifetimes, straight from the definition."""

from collections.abc import Mapping, Sequence

from twinfer.backends.plan import Home, Lifetime, PlannedTensor, Step


def derive_lifetimes(steps: Sequence[Step], tensors: Mapping[str, PlannedTensor]) -> list[Lifetime]:
    """A root in the arena lives from the first to the last step that uses it or a part of it."""
    uses: dict[str, list[int]] = {}
    for position, step in enumerate(steps):
        for name in (*step.inputs, *step.outputs, *step.workspace):
            if name not in tensors:
                continue
            while (parent := tensors[name].parent) is not None:
                name = parent
            if tensors[name].home is Home.ARENA:
                uses.setdefault(name, []).append(position)
    return [Lifetime((root,), positions[0], positions[-1]) for root, positions in uses.items()]
