"""Breaches of the map states, made around one step's launch."""

from collections.abc import Callable

from twinfer.backends.workload import WorkingMemDescriptor
from twinfer.tensors.storage import Claim, State
from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.storage import OpenCLStorage
from twinfer_harness.selftest.planting import Effect, Family, Original, Patches, Planter

family = Family("maps")

Launch = Callable[[], None]
_at_a_kernel = family.fault(lambda site: site.is_kernel, Effect.CERTAIN)


@_at_a_kernel
def kernel_on_a_mapped_tensor(planter: Planter) -> None:
    def launch_mapped(launch: Launch, handles: WorkingMemDescriptor) -> None:
        with handles.inputs[0].mapped(), Patches() as patches:
            patches.set(OpenCLStorage, "kernel_access", lambda storage, claim: storage.memory)
            launch()

    planter.change_launch(launch_mapped)


@_at_a_kernel
def second_map_allowed(planter: Planter) -> None:
    def map_twice(launch: Launch, handles: WorkingMemDescriptor) -> None:
        launch()
        with handles.outputs[0].mapped(), Patches() as patches:
            patches.set(OpenCLStorage, "map", lambda storage, claim, blocking: None)
            handles.outputs[0].map()

    planter.change_launch(map_twice)


@_at_a_kernel
def unmap_without_a_map_allowed(planter: Planter) -> None:
    def unmap(launch: Launch, handles: WorkingMemDescriptor) -> None:
        launch()
        with Patches() as patches:
            patches.set(OpenCLStorage, "unmap", lambda storage, claim: None)
            handles.outputs[0].unmap()

    planter.change_launch(unmap)


@_at_a_kernel
def map_left_open(planter: Planter) -> None:
    def leave_open(launch: Launch, handles: WorkingMemDescriptor) -> None:
        launch()
        handles.inputs[0].map()

    planter.change_launch(leave_open)


@_at_a_kernel
def unmap_never_reaches_the_driver(planter: Planter) -> None:
    def lose_unmap(launch: Launch, handles: WorkingMemDescriptor) -> None:
        launch()
        with Patches() as patches, handles.outputs[0].mapped():
            patches.set(Buffer, "close", lambda buffer, extent: None)

    planter.change_launch(lose_unmap)


@_at_a_kernel
def pending_map_claims_to_be_complete(planter: Planter) -> None:
    def eager(original: Original, storage: OpenCLStorage, claim: Claim) -> State:
        state: State = original(storage, claim)
        return State.MAPPED if state is State.MAP_PENDING else state

    def map_eagerly(launch: Launch, handles: WorkingMemDescriptor) -> None:
        launch()
        with Patches() as patches:
            patches.wrap(OpenCLStorage, "state", eager)
            handles.outputs[0].map(False)
        handles.outputs[0].unmap()

    planter.change_launch(map_eagerly)
