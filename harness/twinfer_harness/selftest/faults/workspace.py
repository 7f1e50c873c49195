"""A GPU's workspace that is too small, misplaced, or read before it is written."""

from dataclasses import replace

from twinfer.backends.fusion.stream import KernelComponentGroup as Group
from twinfer.backends.plan import Plan
from twinfer.compiler.planner import place
from twinfer.placement.blocks import ALIGNMENT
from twinfer.placement.search import SearchStrategy
from twinfer_accel.execution import building
from twinfer_harness.selftest.faults.launches import change_parts
from twinfer_harness.selftest.planting import Devices, Effect, Family, Patches, Planter
from twinfer_harness.selftest.sites import Site

family = Family("workspace")


def _has_workspace(site: Site) -> bool:
    return bool(site.step.workspace)


@family.kernel_fault(_has_workspace, Effect.CERTAIN, on=Devices.EMULATED)
def workspace_declared_too_small(patches: Patches, group: Group) -> None:
    short = 2 * ALIGNMENT
    change_parts(patches, lambda k, _: replace(k, workspace_bytes=k.workspace_bytes - short))


@family.kernel_fault(lambda site: site.uses_winograd, on=Devices.EMULATED)
def workspace_read_but_never_filled(patches: Patches, group: Group) -> None:
    patches.wrap(building, "generate", lambda original, *given: list(original(*given))[1:])


@family.fault(_has_workspace, Effect.CERTAIN, on=Devices.EMULATED)
def workspace_planned_for_the_next_step(planter: Planter) -> None:
    def change(plan: Plan) -> Plan:
        lives = list(plan.lifetimes)
        for position, life in enumerate(lives):
            if life.roots == planter.site.step.workspace:
                planter.confirm()
                lives[position] = replace(life, first=life.first + 1, last=life.last + 1)
        return place(replace(plan, lifetimes=tuple(lives)), SearchStrategy())

    planter.change_plan(change)
