"""Small steps that share a launch.

A member of a chain has no kernel of its own. A run that is watched launches the chain for one step
at a time, and a replay launches the same code for many.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from twinfer.graph.types import Array
from twinfer_accel.devices.device import Program, driver_errors
from twinfer_accel.execution.grid import GridKernel, GridLauncher, Launchable
from twinfer_accel.execution.launcher import Binding, Compiled, Launcher, Place
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.gpu.hopper import chain
from twinfer_accel.kernels.gpu.vectors import WIDEST
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.program import distinct
from twinfer_accel.kernels.target import Target
from twinfer_accel.memory.queue import Queue

_SHORTEST_RUN = 4
_LEAST_SHARE = 3 / 4
"""With fewer small steps, the host has launched them while the device ran the large ones."""
_MOST_LOAD = 400_000
"""Steps with more work than this on average take longer than their launches, and so hide them."""
_MOST_MEMBERS = 48
"""A chain is one function, which takes ever longer to compile."""
_AHEAD_BYTES = 32 * 1024
"""With more, the tasks that wait slow down the step that they are waiting for."""
_OVERLAP_WORK = 1000
"""Windows that NumPy cannot tell apart in this many tries count as overlapping."""


class Chain(NamedTuple):
    kernel: Kernel
    members: Sequence[str]
    """Their names, in the order of their numbers."""


def chains_of(
    kernels: Sequence[Kernel], loads: Sequence[float | None], target: Target
) -> dict[int, Chain]:
    """The chain of each of a network's kernels that gains by one, by its position.

    `loads` has the work of each short step, and None for the others.
    """
    if chain.FEATURE not in target.features:
        return {}

    def suits(position: int) -> bool:
        return loads[position] is not None and chain.can_be_member(kernels[position], target)

    runs = [list(run) for fit, run in itertools.groupby(range(len(kernels)), suits) if fit]
    positions = [position for run in runs if len(run) >= _SHORTEST_RUN for position in run]
    if not positions or len(positions) < _LEAST_SHARE * len(kernels):
        return {}
    if sum(filter(None, loads)) > _MOST_LOAD * len(kernels):
        return {}
    stretches: list[list[int]] = [[]]
    names: set[str] = set()
    for position in positions:
        names.add(kernels[position].name)
        if len(names) > _MOST_MEMBERS:
            stretches.append([])
            names = {kernels[position].name}
        stretches[-1].append(position)
    found: dict[int, Chain] = {}
    for stretch in stretches:
        members = distinct([kernels[position] for position in stretch])
        own = Chain(chain.kernel_of(members, target), [member.name for member in members])
        found |= dict.fromkeys(stretch, own)
    return found


class Member(Compiled):
    """A kernel whose program is that of its chain."""

    def __init__(self, alone: Compiled, own: Chain) -> None:
        assert isinstance(alone, GridKernel)
        super().__init__(alone.kernel)
        self.alone, self.chain, self.built = alone, own, own.kernel

    def launcher(self, program: Program, queue: Queue) -> Launcher:
        return MemberLauncher(self, program, queue)


class _Step(NamedTuple):
    launcher: "MemberLauncher"
    arguments: Sequence[tuple[cl.Buffer, int]]
    """Each a buffer and an offset in bytes."""
    level: int = 0
    """The steps of one level may run at once, after all those of the levels below."""


class MemberLauncher(GridLauncher):
    def __init__(self, member: Member, program: Program, queue: Queue) -> None:
        self.chain, self.program = member.chain, program
        self.seats = chain.seats(member.kernel, member.alone.device.target)
        super().__init__(member.alone, program, queue)

    def _launchable(self, program: Program) -> Launchable:
        return _ChainLaunch(self.chain, program, self.queue)

    @property
    def is_chained(self) -> bool:
        """Tensors that start anywhere need a kernel of its own after all."""
        return isinstance(self.launch, _ChainLaunch)

    def idle(self) -> Launchable:
        """A launch of the chain with nothing to do."""
        launch = _ChainLaunch(self.chain, self.program, self.queue)
        launch.take([])
        return launch

    def step(self, places: Sequence[Place]) -> _Step:
        placed = [(x.buffer.memory, x.buffer.origin + x.offset) for x in places]
        return _Step(self, [*((buffer, 0) for buffer in self.own), *placed])

    def _set_arguments(self, places: Sequence[Place]) -> None:
        if isinstance(self.launch, _ChainLaunch):
            self.launch.take([self.step(places)])
        else:
            super()._set_arguments(places)


class _ChainLaunch(Launchable):
    def __init__(self, own: Chain, program: Program, queue: cl.CommandQueue) -> None:
        super().__init__(own.kernel, program, queue)
        self._chain, self._steps = own, b""

    def take(self, steps: Sequence[_Step]) -> None:
        """Set the arguments for these steps, which are in the order of their levels."""
        buffers = list(dict.fromkeys(buffer for step in steps for buffer, _ in step.arguments))
        table = self._table_of(steps, buffers)
        if table.tobytes() != self._steps:
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            with driver_errors("allocating a chain's table"):
                self._table = cl.Buffer(self.queue.context, flags, hostbuf=table.tobytes())
            self._steps = table.tobytes()
            own, tasks = self._chain.kernel, int(table["tasks"][0])
            self.resize(min(own.groups, max(tasks, 1)) * own.group_size)
        self.set_arguments([self._table, *buffers, *[None] * (chain.BUFFERS - len(buffers))])

    def _table_of(self, steps: Sequence[_Step], buffers: Sequence[cl.Buffer]) -> Array:
        table, tasks = np.zeros((), chain.TABLE), 0
        arguments: list[int] = []
        level_starts: dict[int, int] = {}
        for position, (launcher, own, level) in enumerate(steps):
            kernel = launcher.kernel
            count = ceil_div(kernel.groups, launcher.seats)
            stride = kernel.constant_bytes // (count * WIDEST) * WIDEST % 2**32
            table["entries"][position] = chain.Entry(
                first_task=tasks,
                end_task=tasks + count,
                awaited=level_starts.setdefault(level, tasks),
                member=self._chain.members.index(kernel.name),
                groups=kernel.groups,
                seats=launcher.seats,
                first_argument=len(arguments),
                stride=stride,
                ahead=min(stride, _AHEAD_BYTES),
            )
            arguments += [buffers.index(x) << chain.OFFSET_BITS | offset for x, offset in own]
            tasks += count
        table["arguments"][: len(arguments)] = arguments
        table["tasks"][0] = tasks
        return table


def joined(
    launchers: Sequence[Launcher], bindings: Sequence[Callable[[], Binding]]
) -> Iterator[Callable[[], None]]:
    """Launches that do what these do, with neighbours from one chain together."""

    def program_of(position: int) -> Program | None:
        launcher = launchers[position]
        if isinstance(launcher, MemberLauncher) and launcher.is_chained:
            return launcher.program
        return None

    for program, positions in itertools.groupby(range(len(launchers)), program_of):
        if program is None:
            yield from (launchers[position].enqueue for position in positions)
            continue
        for steps in _launches([(launchers[x], bindings[x]()) for x in positions]):
            first = steps[0].launcher
            launch = _ChainLaunch(first.chain, program, first.queue)
            launch.take(sorted(steps, key=lambda step: step.level))
            yield launch.enqueue


def _launches(bound: Sequence[tuple[Launcher, Binding]]) -> Iterator[list[_Step]]:
    """As many steps as each table holds, each at the lowest level that its bytes allow."""
    steps: list[_Step] = []
    bindings: list[Binding] = []
    for launcher, binding in bound:
        assert isinstance(launcher, MemberLauncher)
        step = launcher.step(binding.places)
        if not _fit([*steps, step]):
            yield steps
            steps, bindings = [], []
        earlier = (x.level for x, other in zip(steps, bindings) if _conflict(other, binding))
        steps.append(step._replace(level=1 + max(earlier, default=0)))
        bindings.append(binding)
    yield steps


def _fit(steps: Sequence[_Step]) -> bool:
    buffers = [buffer for step in steps for buffer, _ in step.arguments]
    return (
        len(steps) <= chain.MOST_STEPS
        and len(buffers) <= chain.MOST_ARGUMENTS
        and len(set(buffers)) <= chain.BUFFERS
    )


def _conflict(a: Binding, b: Binding) -> bool:
    """Whether one writes a byte that the other reads or writes."""
    pairs = itertools.chain(
        itertools.product(a.written, (*b.read, *b.written)), itertools.product(a.read, b.written)
    )
    return any(_overlap(x, y) for x, y in pairs)


def _overlap(a: Array, b: Array) -> bool:
    effort: Any = _OVERLAP_WORK
    return bool(np.may_share_memory(a, b, max_work=effort))
