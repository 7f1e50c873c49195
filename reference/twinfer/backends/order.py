"""The default order of steps."""

from collections.abc import Sequence

from twinfer.backends.plan import Step


def by_depth(steps: Sequence[Step]) -> list[Step]:
    """Sort a topological order by longest distance from a source, ties by insertion."""
    made_at: dict[str, int] = {}
    depths = {}
    for step in steps:
        depths[step.guid] = 1 + max((made_at.get(name, 0) for name in step.inputs), default=0)
        made_at.update(dict.fromkeys(step.outputs, depths[step.guid]))
    return sorted(steps, key=lambda step: (depths[step.guid], step.guid))
