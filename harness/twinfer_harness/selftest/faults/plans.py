"""Wrong lifetimes, offsets, orders and windows, which get past the runtime's own validation."""

from collections.abc import Callable
from dataclasses import replace

from twinfer.backends.plan import Lifetime, Plan, StepKind
from twinfer.compiler import storage
from twinfer.compiler.planner import place
from twinfer.compiler.views import View
from twinfer.graph import ops
from twinfer.graph.network import Node
from twinfer.placement.blocks import ALIGNMENT, MemBin
from twinfer.placement.search import SearchStrategy
from twinfer_harness.selftest.planting import Effect, Family, Original, Planter
from twinfer_harness.selftest.sites import Site

family = Family("plans")


def _life(site: Site, tensor: str) -> Lifetime:
    root = site.plan.tensors[tensor].root
    return next(life for life in site.plan.lifetimes if root in life.roots)


def _opens_a_block(site: Site) -> bool:
    return site.is_kernel and _life(site, site.stored).first == site.position


def _spent(site: Site) -> list[Lifetime]:
    """The lifetimes of the operands that no later step reads."""
    lives = (_life(site, name) for name in site.operands)
    return [life for life in lives if life.last == site.position]


def _still_needed(site: Site) -> list[Lifetime]:
    lives = (_life(site, name) for name in site.operands)
    return [life for life in lives if life.last > site.position]


def _change(planter: Planter, change: Callable[[Plan], Plan]) -> None:
    def changed(plan: Plan) -> Plan:
        faulty = change(plan)
        if (faulty.steps, faulty.lifetimes, faulty.bins) != (plan.steps, plan.lifetimes, plan.bins):
            planter.confirm()
        return faulty

    planter.change_plan(changed)


def _replace_lives(planter: Planter, changes: dict[Lifetime, Lifetime | None]) -> None:
    """Memory is placed again, to suit the wrong lifetimes."""

    def change(plan: Plan) -> Plan:
        lives = (changes.get(life, life) for life in plan.lifetimes)
        plan = replace(plan, lifetimes=tuple(filter(None, lives)))
        return place(plan, SearchStrategy())

    _change(planter, change)


def _overwrite(planter: Planter, old: Lifetime) -> None:
    new = _life(planter.site, planter.site.stored)
    merged = Lifetime(old.roots + new.roots, old.first, max(old.last, new.last))
    _replace_lives(planter, {old: merged, new: None})


def _move_result(planter: Planter, offset: int, spare: int) -> None:
    """Put the site's result at `offset`, in a bin that is `spare` bytes larger."""
    life = _life(planter.site, planter.site.stored)

    def change(plan: Plan) -> Plan:
        (arena,) = plan.bins
        blocks = [
            replace(block, offset=offset) if plan.lifetimes[block.index] == life else block
            for block in arena.mem_blocks
        ]
        return replace(plan, bins=(MemBin(blocks, arena.mem_size + spare),))

    _change(planter, change)


def _room(site: Site) -> int:
    """Enough for the site's result at any offset in the arena."""
    return site.plan.arena_size + ALIGNMENT


@family.fault(lambda site: site.is_kernel and bool(_spent(site)), Effect.CERTAIN)
def lifetime_ends_early(planter: Planter) -> None:
    life = _spent(planter.site)[0]
    _replace_lives(planter, {life: replace(life, last=life.last - 1)})


@family.fault(_opens_a_block, Effect.CERTAIN)
def lifetime_starts_late(planter: Planter) -> None:
    life = _life(planter.site, planter.site.stored)
    _replace_lives(planter, {life: replace(life, first=life.first + 1)})


@family.fault(
    lambda site: site.runs(ops.Filter | ops.MatMul) and _opens_a_block(site) and bool(_spent(site)),
    Effect.CERTAIN,
)
def sum_of_products_in_place(planter: Planter) -> None:
    _overwrite(planter, _spent(planter.site)[0])


@family.fault(lambda site: _opens_a_block(site) and bool(_still_needed(site)), Effect.CERTAIN)
def in_place_over_a_needed_tensor(planter: Planter) -> None:
    _overwrite(planter, _still_needed(planter.site)[0])


@family.fault(_opens_a_block, Effect.CERTAIN)
def live_tensors_overlap(planter: Planter) -> None:
    site = planter.site
    operand = next(iter(site.operands.values()))
    start = site.plan.placements[operand.root].offset
    last_line = start + (operand.info.total_size - 1) // ALIGNMENT * ALIGNMENT
    _move_result(planter, last_line, _room(site))


@family.fault(_opens_a_block, Effect.CERTAIN)
def offset_misaligned(planter: Planter) -> None:
    _move_result(planter, planter.site.plan.arena_size + 4, _room(planter.site))


@family.fault(_opens_a_block, Effect.CERTAIN)
def tensor_outside_the_arena(planter: Planter) -> None:
    _move_result(planter, planter.site.plan.arena_size, 0)


def _follows_its_producer(site: Site) -> bool:
    before = site.plan.steps[site.position - 1]
    is_fed = not set(before.outputs).isdisjoint(site.step.inputs)
    return site.is_kernel and before.kind is StepKind.KERNEL and is_fed


@family.fault(_follows_its_producer, Effect.CERTAIN)
def step_before_its_producer(planter: Planter) -> None:
    at = planter.site.position

    def swap(plan: Plan) -> Plan:
        steps = list(plan.steps)
        steps[at - 1], steps[at] = steps[at], steps[at - 1]
        return replace(plan, steps=tuple(steps))

    _change(planter, swap)


@family.fault(lambda site: site.step.kind is StepKind.VIEW, Effect.CERTAIN)
def windows_share_an_origin(planter: Planter) -> None:
    def windows(original: Original, node: Node, *given: object) -> dict[str, View]:
        views: dict[str, View] = original(node, *given)
        if planter.site.stored not in node.outputs:
            return views
        planter.confirm()
        return {name: replace(view, origin=(0,) * len(view.origin)) for name, view in views.items()}

    planter.wrap(storage, "windows_of", windows)
