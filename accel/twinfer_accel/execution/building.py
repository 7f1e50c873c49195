"""Generates and compiles the kernels of workloads."""

from collections.abc import Sequence
from dataclasses import replace

from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer_accel.devices.device import Device
from twinfer_accel.execution.chains import Member, chains_of
from twinfer_accel.execution.cpu.launcher import TeamKernel
from twinfer_accel.execution.grid import GridKernel
from twinfer_accel.execution.launcher import Compiled
from twinfer_accel.execution.workload import OpenCLWorkload
from twinfer_accel.kernels.generate import generate
from twinfer_accel.kernels.gpu.schedule import load_of
from twinfer_accel.kernels.target import Target


def build_workloads(
    device: Device, groups: Sequence[KernelComponentGroup], target: Target
) -> list[OpenCLWorkload]:
    """Generate and compile each group's kernels.

    A kernel that needs many registers may get a smaller work-group than its device allows.
    Only its build tells, and it is then written again within that limit.
    """
    compiled = TeamKernel if target.is_cpu else GridKernel
    parts: list[list[Compiled]] = [
        [
            compiled(device, kernel, packed, group.context.weights)
            for kernel, packed in generate(group, target)
        ]
        for group in groups
    ]
    if not target.is_cpu:
        parts = _chained(groups, parts, target)
    kernels = [part.kernel for own in parts for part in own if not isinstance(part, Member)]
    chains = [part.built for own in parts for part in own if isinstance(part, Member)]
    programs = device.build(kernels, apart=chains)
    workloads = [OpenCLWorkload(device, group, own, programs) for group, own in zip(groups, parts)]
    if target.is_cpu:
        return workloads
    for position, own in enumerate(parts):
        limits = ((x.built, programs[x.built.name].largest_group(x.built.name)) for x in own)
        if exceeded := [limit for kernel, limit in limits if kernel.group_size > limit]:
            narrower = replace(target, max_group=min(exceeded), tuned={})
            (workloads[position],) = build_workloads(device, [groups[position]], narrower)
    return workloads


def _chained(
    groups: Sequence[KernelComponentGroup], parts: Sequence[Sequence[Compiled]], target: Target
) -> list[list[Compiled]]:
    """The same parts, with those that gain by it as members of chains."""
    flat = [part for own in parts for part in own]
    loads = [load_of(group, x.kernel, target) for group, own in zip(groups, parts) for x in own]
    chains = chains_of([part.kernel for part in flat], loads, target)
    members = {flat[position]: Member(flat[position], own) for position, own in chains.items()}
    return [[members.get(part, part) for part in own] for own in parts]
