"""What a kind of fault is, and the patches through which one enters the OpenCL twin."""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias
from unittest import mock

from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.backends.plan import Plan
from twinfer.backends.workload import WorkingMemDescriptor, Workload
from twinfer.compiler import planner
from twinfer.errors import TwinferError
from twinfer.placement.blocks import MemoryStrategy
from twinfer_accel.backend import OpenCLBackend
from twinfer_accel.execution import building, workload
from twinfer_harness.selftest.sites import Site

Original: TypeAlias = Callable[..., Any]
"""What a patch replaced. Its wrapper gets it as the first argument."""


class PlantingError(TwinferError):
    """A fault found nothing to take hold of, so the self-test no longer fits the backend."""


class Effect(enum.Enum):
    """How it is known, without the checker, that a planted fault changed something."""

    MEASURED = enum.auto()
    """Working memory or the outputs differ in some bit from those of a clean run."""
    CERTAIN = enum.auto()
    """The fault is itself a wrong state or plan."""
    CRASH = enum.auto()
    HANG = enum.auto()


class Devices(enum.Flag):
    """Where a fault is planted."""

    CHOSEN = enum.auto()
    """The device that the self-test was asked for."""
    EMULATED = enum.auto()
    """For a fault that needs a GPU's rules, or could harm a real device."""
    BOTH = CHOSEN | EMULATED


class Patches(ExitStack[None]):
    """Undone on exit."""

    def set(self, owner: object, name: str, value: object) -> None:
        if not hasattr(owner, name):
            raise PlantingError(f"{owner} has no {name!r} to patch")
        self.enter_context(mock.patch.object(owner, name, value))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        original = getattr(owner, name, None)
        self.set(owner, name, lambda *given, **named: wrapper(original, *given, **named))


class Planter(Patches):
    """Patches that reach one site. A fault must `confirm` that it has taken hold."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site
        self.is_confirmed = False
        self.mishap: Exception | None = None
        """An error of the patches themselves, which the runtime would pass off as the step's."""

    def confirm(self) -> None:
        self.is_confirmed = True

    def change_plan(self, change: Callable[[Plan], Plan]) -> None:
        """Change the twin's plans after the runtime has validated them."""

        def place(original: Original, plan: Plan, strategy: MemoryStrategy) -> Plan:
            placed: Plan = original(plan, strategy)
            is_ours = all(isinstance(x.backend, OpenCLBackend) for x in plan.tensors.values())
            return change(placed) if is_ours else placed

        self.wrap(planner, "place", place)

    def change_kernel(self, mutate: Callable[[Patches, KernelComponentGroup], None]) -> None:
        """Generate the site's kernel under more patches.

        It gets a program of its own, so that the others need not be compiled again.
        """

        def create(
            original: Original, backend: OpenCLBackend, groups: Sequence[KernelComponentGroup]
        ) -> list[Workload]:
            made: list[Workload] = original(backend, groups)
            for index, group in enumerate(groups):
                if self.is_chosen(group):
                    sound = _generated(backend, group)
                    with Patches() as patches:
                        mutate(patches, group)
                        self.is_confirmed |= _generated(backend, group) != sound
                        (made[index],) = original(backend, [group])
            return made

        self.wrap(OpenCLBackend, "create_workloads", create)

    def change_launch(
        self, change: Callable[[Callable[[], None], WorkingMemDescriptor], None]
    ) -> None:
        """Call `change(launch, handles)` in place of each launch of the site's kernel."""

        def bind(
            original: Original, bound: Workload, handles: WorkingMemDescriptor, stream: object
        ) -> object:
            launch = original(bound, handles, stream)

            def changed() -> None:
                self.confirm()
                try:
                    change(launch, handles)
                except Exception as error:
                    if isinstance(error, PlantingError) or not isinstance(error, TwinferError):
                        self.mishap = error
                    raise

            return changed if self.is_chosen(bound.group) else launch

        self.wrap(workload.OpenCLWorkload, "bind", bind)

    def is_chosen(self, group: KernelComponentGroup) -> bool:
        return self.site.stored in group.context.names_of(group.outputs)


def _generated(backend: OpenCLBackend, group: KernelComponentGroup) -> list[object]:
    """Through the name that the workloads use, which a fault may have patched."""
    parts = vars(building)["generate"](group, backend.device.target)
    return [(kernel, packed.tobytes()) for kernel, packed in parts]


Suits: TypeAlias = Callable[[Site], bool]
Plant: TypeAlias = Callable[[Planter], None]
Mutate: TypeAlias = Callable[[Patches, KernelComponentGroup], None]


@dataclass(frozen=True)
class Fault:
    name: str
    family: str
    suits: Suits
    plant: Plant
    effect: Effect
    devices: Devices
    needs_a_decoder: bool = False

    @contextmanager
    def planted(self, site: Site) -> Iterator[None]:
        with Planter(site) as planter:
            self.plant(planter)
            yield
        if planter.mishap or not planter.is_confirmed:
            why = f": {planter.mishap!r}" if planter.mishap else ""
            raise PlantingError(f"the fault {self.name} did not take hold at {site.stored!r}{why}")


class Family:
    """Decorators that collect kinds of fault, each under the name of its function."""

    def __init__(self, name: str, needs_a_decoder: bool = False) -> None:
        self.name, self._needs_a_decoder = name, needs_a_decoder
        self.faults: list[Fault] = []

    def fault(
        self, suits: Suits, effect: Effect = Effect.MEASURED, *, on: Devices = Devices.CHOSEN
    ) -> Callable[[Plant], None]:
        def collect(plant: Plant) -> None:
            self._add(plant.__name__, suits, plant, effect, on)

        return collect

    def kernel_fault(
        self, suits: Suits, effect: Effect = Effect.MEASURED, *, on: Devices = Devices.CHOSEN
    ) -> Callable[[Mutate], None]:
        """For patches that hold only while the site's kernel is generated."""

        def collect(mutate: Mutate) -> None:
            def plant(planter: Planter) -> None:
                planter.change_kernel(mutate)

            def suits_kernel(site: Site) -> bool:
                return site.is_kernel and suits(site)

            self._add(mutate.__name__, suits_kernel, plant, effect, on)

        return collect

    def _add(self, name: str, suits: Suits, plant: Plant, effect: Effect, on: Devices) -> None:
        self.faults.append(Fault(name, self.name, suits, plant, effect, on, self._needs_a_decoder))
