"""A CPU's workloads as plain values, for the cache of compiled models."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.backends.workload import Workload
from twinfer.cache_folder import code_digest
from twinfer.graph.types import Array
from twinfer_accel.devices.device import Device
from twinfer_accel.devices.identity import cache_key
from twinfer_accel.execution.cpu.launcher import TeamKernel
from twinfer_accel.execution.workload import OpenCLWorkload
from twinfer_accel.kernels.code import Kernel


def identity(device: Device) -> str:
    target = replace(device.target, features=frozenset())
    settings = code_digest(Path(__file__).parents[2]), target, sorted(device.target.features)
    return cache_key(device.entry, repr(settings))


def describe(workload: Workload) -> list[tuple[Kernel, Array]]:
    """In each kernel, a tensor is its position among the workload's inputs and outputs."""
    assert isinstance(workload, OpenCLWorkload)
    positions = {x: at for at, x in enumerate((*workload.inputs, *workload.outputs))}
    described = []
    for part, _ in workload.parts:
        assert isinstance(part, TeamKernel)
        tensors = tuple(positions[x] for x in part.kernel.tensors)
        described.append((replace(part.kernel, tensors=tensors, choice=None), part.constants))
    return described


def restore(
    device: Device, described: Sequence[tuple[KernelComponentGroup, Sequence[tuple[Kernel, Array]]]]
) -> list[Workload]:
    parts: list[list[TeamKernel]] = []
    for group, kernels in described:
        tensors = (*group.inputs, *group.outputs)
        parts.append([])
        for kernel, constants in kernels:
            own = replace(kernel, tensors=tuple(tensors[at] for at in kernel.tensors))
            parts[-1].append(TeamKernel(device, own, constants, group.context.weights))
    programs = device.build([part.kernel for own in parts for part in own])
    return [OpenCLWorkload(device, x, own, programs) for (x, _), own in zip(described, parts)]
