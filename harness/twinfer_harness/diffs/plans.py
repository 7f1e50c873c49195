"""The plan diff: the declared lifetimes and offsets against those that the steps imply."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import islice

from twinfer.backends.plan import Lifetime, StepKind
from twinfer.graph import ops
from twinfer.numpy_backend.lifetimes import derive_lifetimes
from twinfer.placement.blocks import ALIGNMENT
from twinfer_harness.results.findings import Finding, Kind, Naming


@dataclass(frozen=True)
class PlanDiff:
    findings: list[Finding]
    is_in_bounds: bool
    """Whether the plan can be run without touching foreign memory."""


def diff_plan(naming: Naming) -> PlanDiff:
    judge = _PlanJudge(naming)
    misplaced = list(judge.placement())
    wrong = [*judge.order(), *judge.lifetimes(), *judge.in_place(), *judge.overlaps()]
    return PlanDiff([*misplaced, *wrong], is_in_bounds=not misplaced)


class _PlanJudge:
    def __init__(self, naming: Naming) -> None:
        self._naming, self._plan = naming, naming.plan
        derived = derive_lifetimes(self._plan.steps, self._plan.tensors)
        self._lives = {life.roots[0]: life for life in derived}
        self._pairs = {
            pair for life in self._plan.lifetimes for pair in zip(life.roots, life.roots[1:])
        }

    def _finding(self, position: int, root: str, message: str) -> Finding:
        return self._naming.finding(Kind.PLAN, position, root, message)

    def _name(self, root: str) -> str:
        return repr(self._naming.tensor(root))

    def _extent(self, root: str) -> range:
        start = self._plan.placements[root].offset
        return range(start, start + self._plan.tensors[root].info.total_size)

    def order(self) -> Iterator[Finding]:
        ready = set(self._naming.network.constants)
        for position, step in enumerate(self._plan.steps):
            for name in step.inputs:
                if name not in ready:
                    yield self._finding(position, name, "it is read before any step has made it")
            ready.update(step.outputs)

    def placement(self) -> Iterator[Finding]:
        plan = self._plan
        blocks = Counter(block.index for bin_ in plan.bins for block in bin_.mem_blocks)
        places: Counter[str] = Counter()
        for index, life in enumerate(plan.lifetimes):
            places.update(dict.fromkeys(life.roots, blocks[index]))
        for root, life in self._lives.items():
            if places[root] != 1:
                yield self._finding(life.first, root, f"it has {places[root]} places in memory")
                continue
            extent, size = self._extent(root), plan.bins[plan.placements[root].bin].mem_size
            where = f"its bytes {extent.start} to {extent.stop}"
            if extent.start < 0 or extent.stop > size:
                yield self._finding(life.first, root, f"{where} leave a buffer of {size}")
            elif extent.start % ALIGNMENT:
                yield self._finding(life.first, root, f"{where} are not aligned to {ALIGNMENT}")

    def lifetimes(self) -> Iterator[Finding]:
        for declared in self._plan.lifetimes:
            unused = [root for root in declared.roots if root not in self._lives]
            if unused:
                yield self._finding(0, unused[0], "it has a lifetime, but no step uses it")
                continue
            first, last = self._lives[declared.roots[0]].first, self._lives[declared.roots[-1]].last
            if (declared.first, declared.last) != (first, last):
                message = (
                    f"it is declared live for steps {declared.first} to {declared.last}, "
                    f"but steps {first} to {last} use it"
                )
                starts_wrong = declared.first != first
                position = first if starts_wrong else last
                yield self._finding(position, declared.roots[0 if starts_wrong else -1], message)

    def in_place(self) -> Iterator[Finding]:
        for old, new in sorted(self._pairs):
            if {old, new} <= self._lives.keys() and (fault := self._in_place_fault(old, new)):
                message = f"it overwrites {self._name(old)} in place, but {fault}"
                yield self._finding(self._lives[new].first, new, message)

    def _in_place_fault(self, old: str, new: str) -> str | None:
        plan, position = self._plan, self._lives[new].first
        step, a, b = plan.steps[position], plan.tensors[old].info, plan.tensors[new].info
        if step.kind is not StepKind.KERNEL or not all(
            isinstance(node.op, ops.ELEMENTWISE) for node in step.nodes
        ):
            return "the step is not elementwise"
        read = [x for x in step.inputs if x in plan.tensors and plan.tensors[x].root == old]
        if read != [old] or new not in step.outputs:
            return "the step does not map the whole of one to the whole of the other"
        if len({(x.shape, x.data_type, x.strides, x.padding) for x in (a, b)}) > 1:
            return "their layouts differ"
        if self._lives[old].last > position:
            return f"step {self._lives[old].last} still reads it"
        return None

    def overlaps(self) -> Iterator[Finding]:
        placements = self._plan.placements
        roots = [root for root in self._lives if root in placements and self._extent(root)]
        bins: defaultdict[int, _Occupancy] = defaultdict(_Occupancy)
        for number, root in enumerate(roots):
            life, extent = self._lives[root], self._extent(root)
            for before in bins[placements[root].bin].add(number, extent, life):
                other, theirs = roots[before], self._extent(roots[before])
                if (other, root) not in self._pairs:
                    start, stop = max(extent.start, theirs.start), min(extent.stop, theirs.stop)
                    message = (
                        f"it shares bytes {start} to {stop} with "
                        f"{self._name(other)}, which is live until step {self._lives[other].last}"
                    )
                    yield self._finding(life.first, root, message)


class _Occupancy:
    """The live blocks of one buffer, which are added in the order of their first steps."""

    def __init__(self) -> None:
        self._blocks: list[tuple[int, int, int]] = []
        """Start, stop and number, sorted."""
        self._stops: list[int] = []
        self._deaths: list[tuple[int, tuple[int, int, int]]] = []

    def add(self, number: int, extent: range, life: Lifetime) -> list[int]:
        """Returns the numbers of the live blocks that share bytes with this one."""
        blocks, stops = self._blocks, self._stops
        while self._deaths and self._deaths[0][0] < life.first:
            _, dead = heappop(self._deaths)
            del blocks[bisect_left(blocks, dead)], stops[bisect_left(stops, dead[1])]
        # Of those that start below its stop, all overlap it but those that stop by its start.
        below = bisect_left(blocks, (extent.stop,))
        count = below - bisect_right(stops, extent.start)
        nearest = (blocks[at] for at in reversed(range(below)))
        met = sorted(islice((other for _, stop, other in nearest if stop > extent.start), count))
        insort(blocks, block := (extent.start, extent.stop, number))
        insort(stops, extent.stop)
        heappush(self._deaths, (life.last, block))
        return met
