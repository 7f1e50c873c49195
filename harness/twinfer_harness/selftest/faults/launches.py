"""Kernels that are launched with the wrong size or arguments, too seldom, or never return."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from twinfer.backends.fusion.stream import KernelComponentGroup as Group
from twinfer.backends.workload import WorkingMemDescriptor
from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer.tensors.handles import TensorHandle
from twinfer_accel.execution import building, workload
from twinfer_accel.execution.launcher import Place
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.fused import Fused
from twinfer_harness.selftest.planting import (
    Devices,
    Effect,
    Family,
    Original,
    Patches,
    Planter,
    PlantingError,
)
from twinfer_harness.selftest.sites import Site

family = Family("launches")

Launch = Callable[[], None]


def change_parts(patches: Patches, change: Callable[[Kernel, Array], Kernel]) -> None:
    def generate(original: Original, *given: object) -> Iterator[tuple[Kernel, Array]]:
        for kernel, packed in original(*given):
            yield change(kernel, packed), packed

    patches.wrap(building, "generate", generate)


@family.kernel_fault(lambda site: any(k.items > k.group_size for k in site.kernels))
def launch_one_group_short(patches: Patches, group: Group) -> None:
    change_parts(patches, lambda k, _: replace(k, items=k.items - k.group_size or k.items))


@family.kernel_fault(lambda site: site.runs(ops.Filter))
def half_the_constants_uploaded(patches: Patches, group: Group) -> None:
    def truncate(kernel: Kernel, packed: Array) -> Kernel:
        packed[packed.size // 8 * 4 :] = 0
        return kernel

    change_parts(patches, truncate)


@family.fault(lambda site: site.is_kernel)
def never_launched(planter: Planter) -> None:
    planter.change_launch(lambda launch, handles: None)


@family.fault(lambda site: site.is_kernel)
def launched_in_the_first_run_only(planter: Planter) -> None:
    done: set[Launch] = set()

    def once(launch: Launch, handles: WorkingMemDescriptor) -> None:
        if launch not in done:
            done.add(launch)
            launch()

    planter.change_launch(once)


@family.fault(lambda site: site.is_kernel)
def input_used_as_scratch(planter: Planter) -> None:
    def scribble(launch: Launch, handles: WorkingMemDescriptor) -> None:
        launch()
        with handles.inputs[0].mapped() as elements:
            elements[..., -1] = 1

    planter.change_launch(scribble)


def _move_argument(planter: Planter, tensor: str, bytes_: Callable[[TensorHandle], int]) -> None:
    """In the site's launches, the address of `tensor` is that many bytes too low."""

    def place(original: Original, launch: workload.Launch, handle: TensorHandle) -> Place:
        found: Place = original(launch, handle)
        shift = bytes_(handle) if handle.get_tensor().label == tensor else 0
        return found._replace(offset=found.offset - shift)

    def moved(launch: Launch, handles: WorkingMemDescriptor) -> None:
        if all(x.get_tensor().label != tensor for x in (*handles.inputs, *handles.outputs)):
            raise PlantingError(f"no argument is labelled {tensor!r}")
        with Patches() as patches:
            patches.wrap(workload.Launch, "_place", place)
            launch()

    planter.change_launch(moved)


def _window_offset(handle: TensorHandle) -> int:
    return handle.get_tensor().info().offset_first_element


def _offset_windows(site: Site) -> list[str]:
    return [name for name, tensor in site.operands.items() if any(tensor.origin)]


@family.fault(lambda site: site.is_kernel and any(site.result.origin))
def output_window_offset_lost(planter: Planter) -> None:
    _move_argument(planter, planter.site.stored, _window_offset)


@family.fault(lambda site: site.is_kernel and bool(_offset_windows(site)))
def input_window_offset_lost(planter: Planter) -> None:
    _move_argument(planter, _offset_windows(planter.site)[0], _window_offset)


@family.fault(lambda site: site.is_kernel, on=Devices.EMULATED)
def input_address_off_by_one(planter: Planter) -> None:
    first = next(iter(planter.site.operands))
    _move_argument(planter, first, lambda handle: -handle.get_data_type().itemsize)


def _before_each_store(patches: Patches, statement: str) -> None:
    def store(original: Original, kernel: Fused, *given: object) -> None:
        kernel.code.line(statement)
        original(kernel, *given)

    patches.wrap(Fused, "store", store)


@family.kernel_fault(lambda site: True, Effect.CRASH, on=Devices.EMULATED)
def store_through_a_wild_pointer(patches: Patches, group: Group) -> None:
    _before_each_store(patches, "*(volatile __global int *)(size_t)64 = 0;")


@family.kernel_fault(lambda site: True, Effect.HANG, on=Devices.EMULATED)
def loop_that_never_ends(patches: Patches, group: Group) -> None:
    _before_each_store(patches, "for (volatile int waiting = 1; waiting;) {}")
